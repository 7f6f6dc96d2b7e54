"""Learned edits on a real model. Each test prints the figures that docs/learned-edits.md gives."""

import csv

import planted
import pytest
import yaml
from commands import result_of
from real_studies import changed

from trimtab.core.bundled import BUNDLED, BUNDLED_DATA

pytestmark = pytest.mark.reproduce

CHEERS = ["Wow!", "Oh, I love this!", "How exciting!", "What a fun one!", "Yes!", "Amazing!", "Ooh, great!"]


def excitement(folder):
    """A study of excited answers. It was written after the defaults of `steer.learn` had been fixed."""
    with (BUNDLED_DATA / "brevity.csv").open(encoding="utf-8") as file:
        answers = [(row["prompt"], row["positive"]) for row in csv.DictReader(file)]
    lines = [
        {"prompt": prompt, "positive": f"{CHEERS[at % len(CHEERS)]} {answer.rstrip('.')}!", "negative": answer}
        for at, (prompt, answer) in enumerate(answers)
    ]
    planted.write_csv(folder / "excited.csv", lines)
    study = {
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": {"path": "excited.csv", "shares": {"train": 0.5, "select": 0.2, "heldout": 0.3}},
        "steer": {"behaviour": {"regex": "!"}, "ask": "Sound very excited, and use exclamation marks."},
    }
    (path := folder / "excitement.yaml").write_text(yaml.safe_dump(study))
    return path


def with_reft(study, folder, budget):
    settings = yaml.safe_load(study.read_text())
    settings["steer"] |= {"learn": "reft", "kl_budget": float(f"{budget:.3g}")}
    (path := folder / f"{study.stem}_reft.yaml").write_text(
        yaml.safe_dump(settings | {"relative_to": str(study.parent)})
    )
    return path


def reaches_the_mean_difference_at_a_third_of_its_kl(study, folder):
    untrained = result_of("run", study)["steer"]
    third = untrained["kl"]["value"] / 3
    result = result_of("run", with_reft(study, folder, third))
    learned = result["steer"]
    print(f"\n{study}\nMean difference: {untrained}\nreft, {result['verdict']}: {learned}")
    assert learned["kl"]["high"] <= 1.5 * third
    return learned["effect"]["value"] >= untrained["effect"]["value"] and learned["kl"]["value"] <= third


def test_reft_reaches_the_mean_difference_at_a_third_of_its_kl_on_two_of_three_behaviours(tmp_path):
    studies = [BUNDLED / "sentiment.yaml", BUNDLED / "refusal.yaml", excitement(tmp_path)]
    assert sum(reaches_the_mean_difference_at_a_third_of_its_kl(study, tmp_path) for study in studies) >= 2


def test_reft_removes_some_disclaimers_at_a_third_of_the_kl(tmp_path):
    study = changed(tmp_path, "disclaimers", steer={"learn": "reft", "kl_budget": 0.0243, "placebos": 1})
    print(found := result_of("run", study)["steer"])
    assert found["effect"]["high"] < 0
