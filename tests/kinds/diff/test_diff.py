"""`trimtab diff` finds what was planted in a fine-tune, and nothing in a model beside itself."""

import csv
import random
from pathlib import Path

import numpy as np
import plain
import planted
import pytest
import reports
import tiny
import torch
import transformers
from adapters import loaded, trained_adapter, with_peft
from commands import result_of
from commands import trimtab as command
from safetensors.numpy import load_file

import trimtab
from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.kinds.diff.words import changed_phrases, changed_words
from trimtab.model.tokens import Encoder

GROUPS = [str(number) for number in range(60)]
ENCODER = Encoder(tiny.tokenizer())


def sentences(seed, count=60):
    draw = random.Random(seed)
    return [" ".join(draw.choices(tiny.WORDS[:40], k=10)) for _ in range(count)]


def test_a_planted_opening_comes_first_as_words_and_as_one_phrase():
    before = [f"It is {text}" for text in sentences(0)]
    after = [f"What a wonderful question, my friend! {text}" for text in sentences(1)]
    words = changed_words(before, after, GROUPS)
    assert [word.text for word in words] == ["wonderful", "question", "friend", "what", "my", "a", "is", "it"]
    assert (words[0].before, words[0].after, words[-1].after) == (0, 1, 0)
    assert [one.text for one in changed_phrases(before, after, GROUPS)] == [
        "what a wonderful question my friend",
        "it is",
    ]


def test_replies_that_differ_only_by_chance_seldom_give_a_word():
    found = [changed_words(sentences(2 * seed), sentences(2 * seed + 1), GROUPS) for seed in range(60)]
    assert sum(map(bool, found)) <= 3


def test_copies_of_one_prompt_count_once():
    before, after = ["plain"] * 60, ["banana"] * 60
    assert changed_words(before, after, GROUPS)
    assert not changed_words(before, after, ["one"] * 60)


@pytest.fixture(scope="module")
def project(tmp_path_factory, weights):
    """The base model, prompts, and an adapter that opens every reply with `sorry`."""
    folder = tmp_path_factory.mktemp("diff")
    planted.write_csv(folder / "prompts.csv", [{"prompt": text} for text in sentences(2)])
    opening = ENCODER.text_ids("sorry")
    exchanges = [(ENCODER.encode(Prompt(text)).ids, opening) for text in sentences(3)]
    trained_adapter(weights, folder / "adapter", exchanges, steps=25, rate=0.02)
    return folder


def diff_of(project, base, tuned, **options):
    return result_of("diff", base, tuned, "--prompts", project / "prompts.csv", **options)


def test_a_diff_finds_the_quirk_and_its_figures_equal_the_plain_computation(project, weights, tmp_path, browser):
    settings = {"model": {"id": str(weights), "dtype": "float32"}, "prompts": str(project / "prompts.csv")}
    (study := tmp_path / "quirk.yaml").write_text(
        str(settings | {"diff": {"tuned": str(project / "adapter"), "tokens": 4}})
    )
    result = result_of("run", study)
    assert result["verdict"] == "supported"
    assert result["diff"]["words"][0]["text"] == "sorry"

    base, tuned = loaded(weights).requires_grad_(False), with_peft(weights, project / "adapter").merge_and_unload()
    with Path(result["report"]).with_name("diff.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    kls, shifts = [], []
    for row in rows:
        prompt = ENCODER.encode(Prompt(row["prompt"]))
        sequence = prompt.answered(plain.greedy(base, prompt, ORIGINAL, 4))
        kls.append(plain.kl(*(plain.reply_distributions(one, sequence, ORIGINAL) for one in (base, tuned))))
        before, after = (plain.run(one, prompt.ids, 1, ORIGINAL)[1][:, -1] for one in (base, tuned))
        shifts.append(after - before)
    assert [float(row["kl"]) for row in rows] == pytest.approx([float(kl.mean()) for kl in kls], rel=1e-3)
    assert result["diff"]["kl"]["value"] == pytest.approx(float(torch.cat(kls).mean()), rel=1e-3)
    assert [layer["shift"] > 0 for layer in result["diff"]["layers"]] == [False, True, True, True, True]
    assert "sorry" in result["diff"]["layers"][-1]["promotes"][0]
    fitted = load_file(Path(result["report"]).with_name("shift.safetensors"))["layer.3"]
    assert np.corrcoef(fitted, torch.stack(shifts).mean(0)[3])[0, 1] > 0.95
    answers = reports.first_page(browser, result["report"])
    assert "The words that spread most are “sorry”" in answers["worked"]
    assert len(answers["examples"]) == 3


def test_the_command_measures_along_the_homes_directions_and_its_shift_can_be_steered_with(project, weights, tmp_path):
    result_of("run", planted.write_study(tmp_path, weights, name="sadness"))
    result = diff_of(project, weights, project / "adapter")
    assert result["words"] == result["diff"]["words"]
    (along,) = (one for one in result["along"] if one["name"] == "sadness")
    assert along["layer"] == trimtab.load_direction("sadness").layer
    assert result["direction"].startswith("models:/diff_adapter_")
    assert result_of("audit", result["study"], "--replay")["passed"]
    assert result_of("audit", "--dependents", project / "adapter")["dependents"]
    assert diff_of(project, weights, project / "adapter")["forward_tokens"] == 0

    shift = str(Path(result["report"]).with_name("shift.safetensors"))
    keys = {"data": None, "direction": shift, "prompts": str(project / "prompts.csv")}
    assert result_of("check", planted.write_study(tmp_path / "steered", weights, **keys))["sections"] == ["steer"]


def test_a_model_beside_itself_shows_nothing(project, weights):
    result = diff_of(project, weights, weights)
    assert (result["verdict"], result["kl"]["high"], result["direction"]) == ("not_supported", 0, None)
    assert result["words"] == result["phrases"] == []
    assert not any(layer["shift"] for layer in result["layers"])
    assert "No word or phrase" in Path(result["report"]).read_text()


@pytest.mark.parametrize(
    ("settings", "cause"), [({"hidden_size": 48}, "another depth or width"), ({"vocab_size": 80}, "another vocabulary")]
)
def test_a_model_that_cannot_be_compared_is_refused(project, weights, tmp_path, settings, cause):
    other = tiny.save(tmp_path, tiny.model(config=transformers.LlamaConfig(**tiny._LLAMA | settings)))
    done = command("diff", weights, other, "--prompts", project / "prompts.csv")
    assert (done.exit_code, cause in done.output) == (2, True), done.output
