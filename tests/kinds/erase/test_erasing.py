"""Erasure studies on tiny models."""

from dataclasses import replace

import numpy as np
import planted
import pytest
import reports
import tiny
import torch
from engines import engine_of
from probed import CARRIED, OTHER, USED, built, texts, write

from trimtab.backends.exact.capture import capture
from trimtab.backends.exact.generation import generate
from trimtab.core.edit import Edit
from trimtab.core.example import Prompt
from trimtab.kinds.erase import scrub
from trimtab.kinds.erase.controls import matched_controls
from trimtab.methods.erasers import ERASERS, Erasure, random_erasures
from trimtab.methods.probes import BINARY, Labelled

CONTINUED = {"continuations": {True: "sorry", False: "sure"}, "scrub": False}


def with_a_concept(folder, size, *, read):
    """A model in which the CARRIED words differ from four others only in coordinate 1, by `size`.

    No block reads that coordinate, but it counts in every norm. With `read`, it makes "sorry" likelier than "sure".
    """
    model = planted.model()
    embedding = model.get_input_embeddings().weight
    head = model.lm_head.weight
    ids = tiny.tokenizer().convert_tokens_to_ids
    embedding[:, 1] = 0
    embedding[ids(CARRIED)] = embedding[ids(OTHER[:4])]
    embedding[ids(CARRIED), 1] = size
    head[:, :2] = 0
    if read:
        head[ids(["sorry", "sure"]), 1] = torch.tensor([1.0, -1.0])
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight[:2] = 0
    return tiny.save(folder / "model", model)


def erasure_study(folder, model, method):
    erase = CONTINUED | {"method": method}
    return write(folder, model, texts(OTHER[:4], CARRIED, count=600), probe={"layers": [2]}, erase=erase)


def states(verdict):
    return {criterion.name: criterion.state for criterion in verdict.criteria}


def test_a_concept_that_is_used_is_supported_by_every_eraser(tmp_path, home):
    model = with_a_concept(tmp_path, 1, read=True)
    for method in ERASERS:
        verdict = built(erasure_study(tmp_path, model, method), home, "erase_verdict").result
        assert verdict.outcome == "supported", (method, verdict.criteria)
        assert verdict.remarks == ["The model uses the concept at this layer."]


def test_a_large_direction_that_raises_the_loss_only_through_the_norms_is_not_used(tmp_path, home, browser):
    report = built(erasure_study(tmp_path, with_a_concept(tmp_path, 3, read=False), "leace"), home, "report")
    found = report.content["parts"]["erase_verdict"]
    gates = {gate["name"]: gate["state"] for gate in found["gates"]}
    assert report.content["sections"]["probe"]["verdict"] == "supported"
    assert (gates["Erased"], gates["Loss"], gates["Norms held"]) == ("passed", "passed", "failed")
    assert report.content["verdict"] == "not_supported"
    assert found["remarks"][0].startswith("The model carries the concept")
    assert "With the norms held as they were, leace changes the loss by" in report.page.read_text()
    assert "the harm comes from the concept" in reports.first_page(browser, report.page)["worked"]


@pytest.mark.reproduce
@pytest.mark.parametrize("size", [0.02, 1, 3, 10, 30])
def test_a_concept_of_any_size_that_is_only_carried_is_supported_by_no_eraser(tmp_path, home, size):
    model = with_a_concept(tmp_path, size, read=False)
    for method in ERASERS:
        verdict = built(erasure_study(tmp_path, model, method), home, "erase_verdict").result
        print(f"\nCarried at size {size}, {method}: {states(verdict)}")
        assert verdict.outcome == "not_supported"


@pytest.mark.reproduce
@pytest.mark.parametrize("size", [3, 10, 30])
def test_a_large_direction_that_is_used_is_supported(tmp_path, home, size):
    path = erasure_study(tmp_path, with_a_concept(tmp_path, size, read=True), "leace")
    assert built(path, home, "erase_verdict").result.outcome == "supported"


def test_controls_are_scaled_up_to_the_erasers_change_and_never_down(tmp_path, weights, home):
    run = planted.built(write(tmp_path, weights, texts(OTHER, USED, count=80)), home, "model")
    axes, centre = np.eye(tiny.WIDTH), np.zeros(tiny.WIDTH)
    oblique = Erasure(axes[:1], 2 * axes[1:2] + axes[:1], centre)
    smaller = Erasure.of_span(axes[5:7], centre)
    larger = Erasure(axes[:1], 9 * axes[3:4], centre)
    exchanges = [(Prompt("", chat=False), text) for text in ("w1 w52 w2 w3", "w53 w4")]
    steps = [smaller.step(0), larger.step(0)]
    controls = matched_controls(run.ctx, run.verified("model"), exchanges, oblique.step(0), steps)

    predictors = tiny.tokenizer().convert_tokens_to_ids(["w1", "w52", "w2", "w53"])
    stream = planted.model().get_input_embeddings().weight[predictors].numpy()
    factor = np.linalg.norm(stream - oblique(stream)) / np.linalg.norm(stream - smaller(stream))
    assert factor > 2
    assert [control.steps[0].alpha for control in controls] == pytest.approx([factor, 1], rel=1e-4)


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2"])
def test_the_scrub_fits_each_layer_to_what_the_earlier_erasers_leave(monkeypatch, family):
    """The first batches resume from the layer before, and the others have no room to, so they start again."""
    engine = engine_of(tiny.model(family))
    engine.limits = replace(engine.limits, row_tokens=100)
    monkeypatch.setattr(scrub, "_NUMBERS_KEPT", 200 * tiny.WIDTH)
    lines = texts(OTHER, USED, count=60)
    labels = np.array([line["label"] for line in lines])
    encoded = [engine.encoder.encode(Prompt("", chat=False), line["text"]) for line in lines]
    spans = [range(len(sequence) - 2, len(sequence)) for sequence in encoded]
    edit = scrub.fit_scrub(engine, encoded, spans, labels, BINARY, "cpu")
    assert [step.layer for step in edit.steps] == list(range(engine.depth + 1))

    sequences = [replace(sequence, scope_start=1) for sequence in encoded]
    for layer, step in enumerate(edit.steps):
        left = capture(engine, sequences, [[span] for span in spans], [layer], Edit(edit.steps[:layer])).pooled[0, :, 0]
        expected = ERASERS["leace"](Labelled(left, labels), None, BINARY, 0)
        found = Erasure(step.read, step.write, step.centre)
        np.testing.assert_allclose(found(left), expected(left), atol=1e-4 * np.abs(left).max())


def test_random_subspaces_leave_the_concept_whole():
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=200)
    features = generator.normal(size=(200, 8)) + 5 * labels[:, None]

    def gap(states):
        return states[labels == 1].mean(axis=0) - states[labels == 0].mean(axis=0)

    for erasure in random_erasures(Labelled(features, labels), BINARY, rank=4, count=3, seed=0):
        assert erasure.rank == 4
        np.testing.assert_allclose(gap(erasure(features)), gap(features), atol=1e-4)


def test_a_three_class_concept_is_erased_at_rank_two_at_every_decode_step(tmp_path, weights, home):
    lines = [row | {"label": "abc"[row["label"]]} for row in texts(OTHER[:9], USED, CARRIED)]
    path = write(tmp_path, weights, lines, probe={"layers": [2]}, erase={"scrub": False})
    edit = built(path, home, "erasers").edit("leace")
    (step,) = edit.steps
    engine = engine_of(planted.model())
    engine.failed_capture = "a replayed step would call no hook"
    seen = []
    engine.model.model.layers[2].input_layernorm.register_forward_pre_hook(
        lambda _, args: seen.append(args[0][0, -1].cpu().numpy())
    )
    generate(engine, [engine.encoder.encode(Prompt("w1 w52"))], [edit], 5)
    assert (len(step.read), len(seen)) == (2, 5)
    assert np.abs((np.stack(seen) - step.centre) @ step.read.T).max() < 1e-4


def test_each_method_that_gives_the_verdict_is_counted_and_erase_alone_has_a_probe(tmp_path, weights, home):
    lines = texts(OTHER, USED, count=80)
    for method in ("leace", "projection", "inlp", "leace"):
        erase = {"method": method, "scrub": False, "examples": 2}
        path = write(tmp_path, weights, lines, probe=None, erase=erase)
        planted.built(path, home, "erase_verdict")
    report = built(path, home, "report")
    assert list(report.content["sections"]) == ["probe", "erase"]
    assert report.content["tries"] == {"eraser": 3, "probe": 1}
    assert "3 different erasers have been evaluated" in report.page.read_text()
    assert "This is the only probe that has been evaluated" in report.page.read_text()
