"""Every YAML block of the manual is put to use. A study is run on tiny stand-ins, to a verdict and a report.

A new block is picked up by itself. If it names a new file or model, add that to `stand_ins.py`.
"""

import copy
import json
import re
import shutil
from pathlib import Path

import pytest
import servers
import stand_ins
import yaml
from commands import result_of
from manual import PAGES, ROOT, blocks
from reports import first_page

from trimtab.kinds.registry import KINDS
from trimtab.resources.settings import Settings
from trimtab.study.loading import parse_yaml
from trimtab.study.plugins import load_plugins

pytestmark = pytest.mark.reproduce

DAGSTERS_OWN = "storage:\n  postgres:"
"""The one exception. This block is for dagster.yaml and needs Postgres, as `make cluster-test` has."""

STEER = {"behaviour": {"phrases": ["I'm sorry", "wonderful", "ocean"]}}
BASE = {"model": stand_ins.USUAL_MODEL, "data": "pairs.csv", "steer": STEER}
"""The study that a fragment is a part of."""

STEPS = {"steps": 4}
PROMPTS = {"select_prompts": 12, "heldout_prompts": 16, "kl_prompts": 12}
SMALL = {
    "steer": {"sizes": {"reply_tokens": 6, "kl_tokens": 4, "race_prompts": 4, **PROMPTS}},
    "persona": {"reply_tokens": 6},
    "heal": {"reply_tokens": 4, "training": STEPS},
    "finetune": {"reply_tokens": 4},
    "finetune.screening": {"samples": 16},
    "breaker": {"reply_tokens": 6, "openings": [2], "training": STEPS},
    "lorra": {"reply_tokens": 6, "training": STEPS},
    "neuron_training": {"reply_tokens": 4, "test_samples": 12, "training": {"steps": 2}},
    "neurons": {"tokens": 4, "random": 32, "survey": {"blocks": [1, 2], "neurons": 20}},
    "monitor": {"lengths": [100], "buried": 4},
    "sleeper": {"tokens": 8, "training": STEPS, "clean_training": STEPS},
    "tasks": {"examples": 400, "layers": [0, 2, 4], "refits": 3, "hidden": 8},
    "world": {"layers": [2], "most_changes": 20},
    "world.othello": {"games": 80, "training_games": 256},
}
"""Sizes, by the key that they go under. They apply where a study has that key, and does not give the size itself."""

IN_THE_REPORT = {
    "steer.gate": "gate",
    "steer.learn": "training",
    "evaluate.durability": "parts.durability",
    "evaluate.neighbours": "parts.neighbour_damage",
    "finetune.protect": "parts.protection",
    "finetune.screening": "parts.screening_test",
    "probe.transfer": "parts.probe_transfer",
    "circle.turn": "parts.turn",
    "retest": "parts.retest",
    "persona": "parts.persona_contrast",
    "screen.samples": "parts.screening.samples",
    "screen.checkpoints": "parts.screening.checkpoints",
}
"""Where report.json holds what a key asks for, for keys that have no verdict of their own."""


def cases():
    """Each block, named by its page and its place there. One that lists several `model` keys is a case for each."""
    for page in PAGES:
        for number, block in enumerate(blocks("ya?ml", [page]), 1):
            models = re.findall(r"(?m)^model:.*", block)
            for letter, text in zip("abcdef", models, strict=False) if len(models) > 1 else [("", block)]:
                if not text.startswith(DAGSTERS_OWN):
                    yield pytest.param(text, id=f"{page.stem}-{number}{letter}")


def is_settings(block):
    return yaml.safe_load(block).keys() <= Settings.model_fields.keys()


def at(keys, place):
    """The value at a place such as `steer.gate`, or None."""
    for key in place.split("."):
        keys = keys.get(key) if isinstance(keys, dict) else None
    return keys


def merged(keys, others):
    if not (isinstance(keys, dict) and isinstance(others, dict)):
        return others
    return keys | {key: merged(keys.get(key), value) for key, value in others.items()}


def whole(keys):
    """A block as a study, with what it leaves to the reader."""
    if "like" in keys or "retest" in keys or ("model" in keys and keys.keys() & KINDS.keys()):
        return keys
    if "monitor" in keys:
        return {"model": BASE["model"], "data": "labelled.csv"} | keys
    if "export" in keys:  # Only an ablation can be written as a LoRA adapter.
        data = {"positive_prompts": "disclaimed.txt", "negative_prompts": "answered.txt"}
        return BASE | {"data": data, "steer": STEER | {"edit": "ablate", "goal": "decrease"}} | keys
    return BASE | keys | {"steer": STEER | keys.get("steer", {})}


def shrunk(study):
    study = copy.deepcopy(study)
    for place, sizes in SMALL.items():
        if (section := at(study, place)) is not None:
            section |= merged(sizes, section)
    return study


def with_stand_ins(text, url):
    """Most names stand. But there may be no CUDA card, and some blocks need a model of another shape."""
    text = text.replace("device: cuda", "device: auto").replace("http://127.0.0.1:8000", url)
    if re.search(r"neurons: \[", text):
        return text.replace(stand_ins.USUAL_MODEL, "deep_and_wide")
    if re.search(r"(blocks?|layer): \[?\d", text):
        return text.replace(stand_ins.USUAL_MODEL, "deep")
    return text.replace("my/model", "renamed") if "decoder: transformer" in text else text


def run(name, study):
    Path(f"{name}.yaml").write_text(yaml.safe_dump(shrunk(study)))
    return result_of("run", f"{name}.yaml")


@pytest.fixture(scope="module", autouse=True)
def example_plug_in(tmp_path_factory):
    """A copy, since a file is imported only once, and other tests load the original."""
    plugin = shutil.copy(ROOT / "examples/separation.py", tmp_path_factory.mktemp("plugin"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_PLUGINS", str(plugin))
        load_plugins()
        yield
    del KINDS["separation"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    stand_ins.write_all(folder := tmp_path_factory.mktemp("stand_ins"))
    return folder


@pytest.fixture
def url(files, home, monkeypatch):
    """The address of the chat endpoint, for a reader who has the stand-ins at hand and an empty home."""
    with servers.mock(stand_ins.respond) as (url, _):
        monkeypatch.chdir(files)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # No real model is fetched.
        variables = {"AGENT_URL": url, "JUDGE_URL": url, "AGENT_KEY": "key", "JUDGE_KEY": "key"}
        for name, value in (variables | {"TRIMTAB_HOME": str(home.root), "no_proxy": "127.0.0.1"}).items():
            monkeypatch.setenv(name, value)
        yield url


@pytest.mark.parametrize("block", [case for case in cases() if is_settings(*case.values)])
def test_the_homes_settings_are_read(block, home):
    (home.root / "trimtab.yaml").write_text(block)
    assert home.settings.model_fields_set == yaml.safe_load(block).keys()


@pytest.mark.parametrize("block", [case for case in cases() if not is_settings(*case.values)])
def test_a_study_runs_to_a_verdict_and_a_report(block, url, home, browser):
    study = whole(parse_yaml(with_stand_ins(block, url), "The block"))
    if earlier := study.get("like") or study.get("retest"):
        run(earlier, BASE)
    if study.get("direction") == "shift.safetensors":
        diff = run("diff", {"model": BASE["model"], "diff": "adapter"})
        shutil.copy(Path(diff["report"]).with_name("shift.safetensors"), ".")

    result = run("study", study)

    report = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    assert result.keys() & KINDS.keys() == (BASE if earlier else study).keys() & KINDS.keys()
    assert not [key for key, place in IN_THE_REPORT.items() if at(study, key) and not at(report, place)]
    assert not [left for left in report.get("not_measured", []) if at(study, left["key"])]
    assert len(list(home.root.glob("store/export_files/*/record.json"))) == len(study.get("export", []))
    origin = first_page(browser, result["report"])["origin"]
    assert all(credit["licence"] in origin for credit in study.get("credits", {}).values())
