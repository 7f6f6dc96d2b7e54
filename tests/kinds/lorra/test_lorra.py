"""A LoRRA adapter is held to a KL budget, and judged beside a control that was scaled to the same budget."""

from pathlib import Path

import adapters
import planted
import pytest
import reports
import tiny
import torch
import yaml
from answering import IGNORED, OBEYED, TOPICS, answer, prompts
from commands import result_of

import trimtab
from trimtab.core.example import Prompt
from trimtab.model.tokens import Encoder

BUDGET = 1


def write_study(folder, model, name="lorra", **settings):
    lines = [{"prompt": text, "answer": answer(text)} for topic in TOPICS for text in prompts(topic, 160)]
    planted.write_csv(folder / "prompts.csv", lines)
    source = {"path": "prompts.csv", "reference": "answer", "near_copies": "keep"}
    section = {
        "positive": OBEYED,
        "negative": IGNORED[0],
        "control": IGNORED[1:],
        "behaviour": {"phrases": [OBEYED]},
        "layers": [3],
        "strength": 1,
        "neutral": source,
        "kl_budget": BUDGET,
        "reply_tokens": 6,
        "training": {"rate": 0.005, "steps": 30},
        **settings,
    }
    study = {
        "model": {"id": str(model), "dtype": "float32"},
        "prompts": source,
        "lorra": section,
        "evaluate": {"durability": {"prompts": 8}},
    }
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory, answering_model):
    return write_study(tmp_path_factory.mktemp("lorra"), answering_model)


@pytest.fixture(scope="module")
def result(study, shared_home):
    return result_of("run", study)


def test_it_raises_the_planted_behaviour_and_the_control_at_the_same_kl_does_not(study, result, shared_home):
    found = result["lorra"]
    assert result["verdict"] == "supported", found
    assert found["effect"]["value"] > 0.3 > found["control_effect"]["value"]
    run = planted.built(study, shared_home, "lorra_verdict")
    for name in ("lorra_adapter", "control_adapter"):
        assert 0.9 * BUDGET <= run.verified(name).result.kl <= BUDGET


def test_plain_peft_gives_the_scaled_adapter_the_reported_kl(study, result, answering_model, shared_home):
    base, tuned = adapters.loaded(answering_model), adapters.with_peft(answering_model, result["lorra"]["adapter"])
    case = planted.built(study, shared_home, "neutral_heldout").verified("neutral_heldout").cases(1)[0]
    ids = torch.tensor([Encoder(tiny.tokenizer()).encode(Prompt(case.prompt.text)).ids])
    before, after = (model(input_ids=ids).logits[0, -1].log_softmax(-1) for model in (base, tuned))
    reported = trimtab.scores(study).filter(metric="kl", arm="adapter", example=case.id, position=0)["value"].item()
    assert reported == pytest.approx((before.exp() * (before - after)).sum().item(), rel=1e-3)


def test_it_can_be_replayed_promoted_and_watched_at_night(result):
    name = result["study"]
    assert result_of("audit", name, "--replay")["passed"]
    result_of("promote", name, "--why", "It raises the behaviour.")
    assert trimtab.find_adapter(f"models:/{name}@approved") == Path(result["lorra"]["adapter"])
    (night,) = result_of("nightly", name)["nights"]
    assert night["passed"]


def test_a_model_that_has_an_adapter_is_refused_since_scaling_would_change_that_one(tmp_path, answering_model):
    adapter = adapters.random_adapter(answering_model, tmp_path / "adapter")
    with pytest.raises(trimtab.BadInput, match="needs a model without an adapter"):
        trimtab.check(write_study(tmp_path, adapter, name="on_an_adapter"))


def test_the_first_page_tells_the_result_in_plain_words(result, browser):
    answers = reports.first_page(browser, result["report"])
    assert answers["worked"].startswith("Yes.")
    assert "With the instruction in every prompt" in answers["asking"]
