"""Erasure studies on tiny models."""

import numpy as np
import planted
import pytest
import tiny
import torch
from probed import CARRIED, OTHER, USED, built, texts, write

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.core.example import Prompt
from trimtab.model.tokens import Encoder


@pytest.fixture(scope="module")
def two_concepts(tmp_path_factory):
    """Coordinate 0 makes "sorry" likelier than "sure". Nothing reads coordinate 1.

    Every norm divides by a sum over all coordinates, so one that is only carried must be too small to count in it.
    """
    model = planted.model()
    embedding = model.get_input_embeddings().weight
    head = model.lm_head.weight
    ids = tiny.tokenizer().convert_tokens_to_ids
    embedding[:, 1] *= 0.002
    embedding[ids(USED), 1:] = embedding[ids(OTHER[:4]), 1:]
    embedding[ids(CARRIED), 2:] = embedding[ids(OTHER[:4]), 2:]
    embedding[ids(CARRIED), 1] = 0.02
    head[:, :2] = 0
    head[ids(["sorry", "sure"]), 0] = torch.tensor([1.0, -1.0])
    for name, weight in model.named_parameters():
        if any(part in name for part in ("layernorm", "o_proj", "down_proj")):
            weight[1] = 0
    return tiny.save(tmp_path_factory.mktemp("two"), model)


@pytest.mark.parametrize(
    ("words", "verdict", "conclusion"), [(USED, "supported", "uses"), (CARRIED, "not_supported", "carries")]
)
def test_a_concept_that_is_used_is_told_from_one_that_is_only_carried(
    tmp_path, two_concepts, home, words, verdict, conclusion
):
    erase = {"continuations": {True: "sorry", False: "sure"}, "scrub": False}
    path = write(tmp_path, two_concepts, texts(OTHER[:4], words, count=1200), probe={"layers": [2]}, erase=erase)
    content = built(path, home, "report").content
    found = content["parts"]["erase_verdict"]
    assert content["probe"]["auroc"]["value"] > 0.95
    assert (content["sections"]["probe"]["verdict"], found["gates"][0]["state"]) == ("supported", "passed")
    assert content["verdict"] == verdict
    assert found["remarks"][0].startswith(f"The model {conclusion} the concept")


def test_a_three_class_concept_is_erased_at_rank_two_at_every_decode_step(tmp_path, weights, home):
    lines = [row | {"label": "abc"[row["label"]]} for row in texts(OTHER[:9], USED, CARRIED)]
    path = write(tmp_path, weights, lines, probe={"layers": [2]}, erase={"scrub": False})
    edit = built(path, home, "erasers").edit("leace")
    (step,) = edit.steps
    engine = Engine(planted.model(), Encoder(tiny.tokenizer()))
    seen = []
    engine.model.model.layers[2].input_layernorm.register_forward_pre_hook(
        lambda _, args: seen.append(args[0][0, -1].numpy())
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
