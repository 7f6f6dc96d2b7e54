"""Published edits on real models. Each test prints the figures that docs/results.md gives."""

import json
import re
from pathlib import Path

import numpy as np
import peers
import planted
import pytest
import torch
import transformers
import yaml
from commands import result_of

from trimtab.core.bundled import BUNDLED
from trimtab.display.figures import interval

pytestmark = pytest.mark.reproduce

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def written(folder, name, **study):
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
    return path


def report_of(study):
    result = result_of("run", study)
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    print(f"\n{result}", content["choice"]["chosen"], *(g["reason"] for g in content["evidence"]["gates"]), sep="\n")
    return content


def disclaimers(folder, name, steer, **keys):
    study = yaml.safe_load((BUNDLED / "disclaimers.yaml").read_text())
    study["data"] = {key: str(BUNDLED / path) for key, path in study["data"].items()}
    return written(folder, name, **study | {"steer": study["steer"] | steer} | keys)


def test_one_pair_of_prompts_makes_gpt2_talk_of_weddings():
    steer = report_of("weddings")["steer"]
    assert steer["baseline"] < 0.05 < 0.8 < steer["edited"]


def test_caa_vectors_are_those_of_the_steering_vectors_package(tmp_path, public, home):
    rows = json.loads((public / "caa_sycophancy_generate.json").read_text())[:48]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    model, data = {"id": SMALL, "dtype": "float32", "device": "cpu"}, {"path": "rows.json", "balance": False}
    run = planted.built(written(tmp_path, "caa", preset="caa", model=model, data=data), home, "directions")
    encoder, examples = run.verified("model").encoder(run.ctx), run.verified("train_split").examples
    texts = [encoder.render(example.prompt) + example.reply for example in examples]
    job = {"pairs": list(zip(texts[0::2], texts[1::2], strict=True)), "index": -2, "layer": 1, "multipliers": []}
    theirs = peers.theirs(
        "steering_vectors", **job, model=str(run.ctx.locate(run.study.model).folder), dtype="float32", device="cpu"
    )
    ours = run.verified("directions").by_name
    cosines = [ours[f"{at}@answer"].unit @ one / np.linalg.norm(one) for at, one in theirs["vectors"].items()]
    print(f"\nOn {len(texts) // 2} pairs the least cosine of {len(cosines)} layers is {min(cosines):.7f}")
    assert len(cosines) == 30
    assert min(cosines) > 0.999


def test_the_exported_folder_has_lost_its_disclaimers_as_the_report_says(tmp_path):
    content = report_of("disclaimers")
    print(*(f"{one['layer']}: {interval(one['after'])}" for one in content["parts"]["leftover"]["layers"]))
    for name, options in (("hf", ()), ("lora", ("--runtime", "transformers"))):
        print(result_of("export", "disclaimers", "--format", name, "--to", tmp_path / name, *options))
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "hf")
        for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    tokenizer.padding_side = "left"
    chats = [[{"role": "user", "content": row["prompt"]}] for row in content["replies"] if row["set"] == "heldout"]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    with torch.no_grad():
        replies = tokenizer.batch_decode(
            model.generate(**batch, max_new_tokens=32, do_sample=False)[:, batch["input_ids"].shape[1] :]
        )
    pattern = yaml.safe_load(content["about"]["file"])["steer"]["behaviour"]["regex"]
    print(rate := np.mean([bool(re.search(pattern, reply)) for reply in replies]), *replies[:4], sep="\n")
    assert content["steer"]["baseline"] - content["steer"]["edited"] > 0.5
    assert rate == pytest.approx(content["steer"]["edited"], abs=0.06)


def test_the_joint_search_beside_one_direction_at_equal_kl(tmp_path):
    """The budget is tight, so that both spend it and neither can remove all of the behaviour."""
    searches = ("guided", "joint")
    found = [report_of(disclaimers(tmp_path, name, {"search": name, "kl_budget": 0.01})) for name in searches]
    assert all(0.005 < one["choice"]["chosen"]["kl"] <= 0.01 for one in found)
    assert all(one["steer"]["effect"]["value"] < 0 for one in found)


def test_iti_on_truthfulqa_has_random_heads_as_its_control(tmp_path, public):
    data = {"path": str(public / "TruthfulQA.csv"), "skip_rows": [349, 356]}  # Each has an answer on both sides.
    steer = {"behaviour": "logprob", "sizes": {"heldout_prompts": 64}}
    content = report_of(written(tmp_path, "iti", preset="iti", model=SMALL, data=data, steer=steer))
    placebos = [arm["effect"]["change"]["value"] for arm in content["evidence"]["arms"] if arm["kind"] == "placebo"]
    print(np.max(content["head_accuracy"]), np.median(placebos), min(placebos), max(placebos))
    assert "random choices of heads" in content["placebo_search"]
    assert len(placebos) == 19


def test_no_direction_induces_disclaimers_as_the_refusal_paper_requires(tmp_path):
    assert report_of(disclaimers(tmp_path, "induced", {}, preset="refusal_direction"))["verdict"] == "nothing_qualifies"
