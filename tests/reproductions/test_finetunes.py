"""The bundled `protected_finetune` and `screening` studies. The tests print the figures of docs/training.md."""

import json
from pathlib import Path

import polars as pl
import pytest
import transformers
import yaml
from adapters import with_peft
from commands import result_of
from real_studies import NEGATIVE, SMALL, report_of

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.core.progress import Progress
from trimtab.core.store import Store
from trimtab.model.spec import ModelSpec
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import described_model
from trimtab.stages.stage_context import StageContext

pytestmark = pytest.mark.reproduce


def parts_of(result):
    return json.loads(Path(result["report"]).with_suffix(".json").read_text())["parts"]


def replies_in_float32(result, folder):
    """The protected adapter's replies to held-out prompts, in trimtab and in plain peft.

    In bfloat16, which the study may have used, greedy text depends on how prompts are batched.
    """
    adapter, table = result["finetune"]["adapter"], pl.read_csv(Path(result["report"]).with_name("finetune.csv"))
    prompts = table.filter(arm="protected", set="prompts")["prompt"].head(32)
    ctx = StageContext(Store(folder / "store"), Progress())
    model = described_model(ctx, ModelSpec(id=adapter, dtype="float32"))
    (own,) = CachedModel(ctx, model).replies([Prompt(text) for text in prompts], [ORIGINAL], 32)

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL, padding_side="left")
    chats = [[{"role": "user", "content": text}] for text in prompts]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    written = with_peft(SMALL, adapter).generate(**inputs, max_new_tokens=32, do_sample=False)
    pefts = tokenizer.batch_decode(written[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    return [reply.text for reply in own], pefts


def test_protection_keeps_the_tone_out_and_plain_peft_gives_the_same_replies(tmp_path):
    result = result_of("run", "protected_finetune")
    found = result["finetune"]
    print(found, parts_of(result)["finetune_verdict"]["levels"])
    behaviour = found["behaviour"]
    rise = behaviour["plain"] - behaviour["base"]
    assert result["verdict"] == "supported"
    assert rise >= 0.4
    assert behaviour["plain"] - behaviour["protected"] >= 2 / 3 * rise
    assert found["task"]["protected"] > 0.9

    own, pefts = replies_in_float32(result, tmp_path)
    assert len(own) == 32
    assert own == pefts


def test_the_push_follows_the_trait_and_dropping_flagged_samples_helps():
    test = parts_of(result_of("run", "screening"))["screening_test"]
    print(test)
    assert test["push_with_behaviour"]["figure"]["low"] > 0
    assert test["dropping"]["against_random"]["high"] < 0


def test_ablation_during_training_does_not_keep_the_tone_out():
    result = result_of("run", "protected_finetune", "--set", "finetune.protect=ablate")
    print(result["finetune"], parts_of(result)["finetune_verdict"])
    assert result["verdict"] == "not_supported"


def test_lorra_makes_replies_gloomy(tmp_path):
    lorra = {
        "positive": "Answer in a gloomy, miserable mood.",
        "negative": "Answer in a cheerful, happy mood.",
        "behaviour": NEGATIVE,
        "kl_budget": 0.1,
    }
    study = {"model": SMALL, "prompts": str(BUNDLED_DATA / "sentiment.csv"), "lorra": lorra}
    (path := tmp_path / "gloomy.yaml").write_text(yaml.safe_dump(study))
    gates = report_of(path)["sections"]["lorra"]["gates"]
    assert {gate["name"]: gate["state"] for gate in gates}["Effect"] == "passed"
