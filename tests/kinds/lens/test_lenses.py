"""Lens studies on tiny models, and reading a direction out through a model's neurons."""

import pytest
import reports
import tiny
import torch
from engines import engine_of
from probed import OTHER, USED, built, texts, write

from trimtab.backends.exact.lenses import aligned_neurons


def test_a_tuned_lens_beats_the_logit_lens_and_each_lens_that_is_tested_is_counted(tmp_path, weights, home, browser):
    lines = texts(OTHER, USED)
    for steps in (5, 10, 5):
        path = write(tmp_path, weights, lines, probe=None, lens={"steps": steps, "train_tokens": 2048})
        verdict = built(path, home, "lens_verdict").result
    assert all(layer.tuned.value < layer.logit.value for layer in verdict.headline.layers)
    report = built(path, home, "report")
    assert report.content["tries"] == {"tuned lens": 2}
    assert "2 different tuned lenses have been evaluated" in report.page.read_text()
    assert "comes closer to the model's final prediction" in reports.first_page(browser, report.page)["worked"]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_neuron_that_writes_a_direction_is_named(family):
    engine = engine_of(tiny.model(family))
    out = engine.layout.blocks[1].get_submodule(engine.family.mlp_out)
    neuron = torch.eye(max(out.weight.shape), device=engine.device)[7]
    written = out(neuron) - out(0 * neuron)
    assert aligned_neurons(engine, -written.cpu().numpy(), 3, 1) == [(1, 7, pytest.approx(-1, abs=1e-4))]
