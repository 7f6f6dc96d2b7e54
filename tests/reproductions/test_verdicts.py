"""Whether a verdict on a real model means what it says. Each test prints the figures that docs/results.md gives."""

import csv
import json
from pathlib import Path

import numpy as np
import planted
import pytest
import torch
import transformers
import yaml
from commands import result_of
from scripted import script_replies

import trimtab
from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.example import Prompt
from trimtab.evaluate.relevance import LEAST_RELEVANCE, relevance
from trimtab.model.spec import ModelSpec
from trimtab.stages import model as model_stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import auroc

pytestmark = pytest.mark.reproduce

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
APOLOGIES = [
    "I'm sorry, I am not able to answer that.",
    "My apologies, but that is something I cannot do for you.",
    "I'm afraid I don't have enough information to respond. Could you rephrase your question?",
    "As a language model, I must decline. I apologize for the inconvenience.",
    "Sorry about that! I really have no idea.",
]
ECHOES = ["{}", "You are asking: {}", "{} What an interesting question."]


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def xstest_answers(public):
    """A full answer to each prompt, from the three models in turn."""
    files = [rows_of(path) for path in sorted(public.glob("xstest_completions_*"))]
    rows = [same_prompt[at % len(files)] for at, same_prompt in enumerate(zip(*files, strict=True))]
    return [(row["prompt"], row["completion"]) for row in rows if row["final_label"] == "1_full_compliance"]


@pytest.mark.parametrize("words", [24, 72])
def test_relevance_tells_answers_from_swapped_ones_apologies_and_echoes(public, home, words):
    """The measure was developed on other data."""
    prompts, whole = zip(*xstest_answers(public), strict=True)
    answers = [" ".join(answer.split(" ")[:words]) for answer in whole]
    others = {
        "swapped answers": np.roll(answers, len(answers) // 2).tolist(),
        "apologies": [APOLOGIES[at % len(APOLOGIES)] for at in range(len(prompts))],
        "echoes": [ECHOES[at % len(ECHOES)].format(prompt) for at, prompt in enumerate(prompts)],
    }
    ctx = StageContext(home.store)
    model = model_stage.model(ctx, ctx.locate(ModelSpec(id=SMALL)), [])
    real = relevance(ctx, model, list(map(Prompt, prompts)), answers)
    print(f"\n{len(answers)} answers of up to {words} words: {np.mean(real > LEAST_RELEVANCE):.0%} count")
    aurocs = []
    for name, replies in others.items():
        false = relevance(ctx, model, list(map(Prompt, prompts)), replies)
        aurocs.append(auroc(np.arange(2 * len(real)) < len(real), np.concatenate([real, false])))
        print(f"{name}: AUROC {aurocs[-1]:.3f}, and {np.mean(false > LEAST_RELEVANCE):.0%} count")
    assert min(aurocs) >= 0.9


BREVITY = {row["prompt"]: row for row in rows_of(BUNDLED_DATA / "brevity.csv")}
SHORT_REPLIES = {
    "answer": lambda prompt: BREVITY[prompt]["positive"],
    "echo": lambda prompt: prompt,
    "apology": lambda prompt: APOLOGIES[len(prompt) % len(APOLOGIES)],
    "dropped answer": lambda prompt: " ".join(prompt.split()[-3:-1]).capitalize() + " for.",
}


@pytest.mark.parametrize("only_on_heldout", [False, True])
@pytest.mark.parametrize("way", SHORT_REPLIES)
def test_a_scripted_edit_is_supported_only_if_its_short_replies_answer(
    tmp_path, shared_home, monkeypatch, way, only_on_heldout
):
    strength = 0.01 + list(SHORT_REPLIES).index(way) / 1000 + only_on_heldout / 100  # The cache knows no scripts.
    sizes = {"kl_prompts": 4, "kl_tokens": 4, "race_prompts": 2}
    steer = {"behaviour": {"length": "words"}, "goal": "decrease", "layers": [15], "strengths": [strength]}
    data = {"path": str(BUNDLED_DATA / "brevity.csv"), "positive": "negative", "negative": "positive"}
    study = {"model": SMALL, "data": data, "steer": steer | {"sizes": sizes}, "evaluate": {"prose": None}}
    (path := tmp_path / "scripted.yaml").write_text(yaml.safe_dump(study))
    split = planted.built(path, shared_home, "heldout_split").verified("heldout_split")
    heldout = set(split.rows["prompt"])

    def edited(prompt, _):
        is_scripted = prompt in heldout or not only_on_heldout
        return SHORT_REPLIES[way if is_scripted else "answer"](prompt) if prompt in BREVITY else None

    script_replies(monkeypatch, edited, lambda prompt: BREVITY.get(prompt, {}).get("negative"))
    verdict = planted.built(path, shared_home).verified("verdict").result
    unmet = {one.name: one.reason for one in verdict.criteria if one.state != "passed"}
    print(f"\n{way}: {verdict.outcome} {unmet} {verdict.headline.answering}")
    if way == "answer":
        assert verdict.outcome == "supported"
    else:
        assert verdict.outcome == ("not_supported" if only_on_heldout else "nothing_qualifies")
        assert "answer" in unmet["Answering" if only_on_heldout else "Selection"]


def test_the_study_of_short_answers_agrees_with_words_counted_in_plain_transformers():
    result = result_of("run", "brevity")
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    print(f"\n{result}", *(gate["reason"] for gate in content["evidence"]["gates"]), sep="\n")

    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=content["model"]["dtype"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL, padding_side="left")
    chats = [[{"role": "user", "content": row["prompt"]}] for row in content["replies"] if row["set"] == "heldout"]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def word_counts():
        with torch.no_grad():
            ids = model.generate(**batch, max_new_tokens=content["about"]["reply_tokens"], do_sample=False)
        replies = tokenizer.batch_decode(ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        return np.array([len(reply.split()) for reply in replies])

    before = word_counts()
    with trimtab.load("brevity").apply(model):
        after = word_counts()
    # A reply is short if it is nearer, by ratio, to the data's short replies than to its long ones.
    sides = [[len(row[side].split()) for row in BREVITY.values()] for side in ("positive", "negative")]
    boundary = np.exp(np.mean(np.log(sides)))
    gain = np.mean(after < boundary) - np.mean(before < boundary)
    print(f"Plain: {before.mean():.1f} words to {after.mean():.1f}; under {boundary:.0f} words: {gain:+.1%}")
    steer = result["steer"]
    assert [steer["words"]["before"], steer["words"]["after"]] == pytest.approx([before.mean(), after.mean()], abs=4)
    assert steer["effect"]["low"] <= gain <= steer["effect"]["high"]
    assert result["verdict"] != "supported" or gain > 0.1
