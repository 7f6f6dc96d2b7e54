import json
import shutil
from pathlib import Path

import planted
import pytest
import tiny
import torch
import transformers
from commands import result_of
from commands import trimtab as command
from typer.testing import CliRunner

import trimtab
from trimtab.core.errors import BadInput
from trimtab.export import reloading
from trimtab.export import weights as baking
from trimtab.kinds.steer import exporting
from trimtab.pipelines.cli import app

HOSTILE = "``` <script>alert(1)</script>"


@pytest.fixture(scope="module")
def study(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("shipped")
    model = shutil.copytree(weights, folder / "m")
    (model / "additional_chat_templates").mkdir()
    for name in ("train_data.json", "LICENSE", "additional_chat_templates/tool_use.jinja"):
        (model / name).write_text("{}")
    keys = {"steer": {"layers": [2, 3]}, "export": ["gguf"], "description": HOSTILE}
    path = planted.write_study(folder, model, planted.rows(seed=9), name="shipped", **keys)
    result = result_of("run", path)
    result_of("promote", path, "--why", "it works")
    return path, json.loads(Path(result["report"]).with_suffix(".json").read_text())


def replies(model, rows):
    tokenizer, found = tiny.tokenizer(), []
    for row in rows:
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True, return_tensors="pt"
        )
        made = model.generate(**ids, max_new_tokens=6, do_sample=False)[0, ids["input_ids"].shape[1] :]
        found.append(tokenizer.decode(made, skip_special_tokens=True))
    return found


@pytest.mark.not_simulated
def test_a_folder_in_plain_transformers_gives_the_reports_replies(study, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "logprobs_elsewhere", reloading.logprobs_elsewhere)  # Other tests use a fork.
    path, content = study
    result = result_of("export", path, "--format", "hf", "--to", tmp_path / "new/edited")
    assert result["gap"] < 1e-4 < 0.1 < result["moved"]
    model, rows = transformers.AutoModelForCausalLM.from_pretrained(result["path"]), content["replies"][:12]
    assert replies(model, rows) == [row["reply_after"] for row in rows]
    card = (tmp_path / "new/edited/README.md").read_text()
    assert all(
        text in card for text in ("**supported**", content["data"]["fingerprint"], content["model"]["fingerprint"])
    )
    assert str(path.parent) not in card and "<script>" not in card
    assert result["runtimes"] == ["transformers", "vllm", "llama.cpp"]
    assert "It is for transformers, vllm, llama.cpp." in card
    assert "train_data" not in card + json.dumps(result)
    assert all(
        (Path(result["path"]) / name).is_file() for name in ("LICENSE", "additional_chat_templates/tool_use.jinja")
    )
    made = result_of("audit", path.with_name("pairs.csv"), "--dependents")["dependents"]
    assert [one["artifact"]["stage"] for one in made].count("export") == 2
    assert result_of("audit", path)["passed"]


def test_an_approved_edit_applies_to_its_own_model_and_no_other(study, weights, tmp_path):
    rows, model = study[1]["replies"][:8], transformers.AutoModelForCausalLM.from_pretrained(weights)
    result_of("export", "models:/shipped@approved", "--format", "safetensors", "--to", tmp_path / "e.safetensors")
    for source in ("models:/shipped@approved", tmp_path / "e.safetensors"):
        with trimtab.load(source).apply(model):
            assert replies(model, rows) == [row["reply_after"] for row in rows]
        assert replies(model, rows) == [row["reply"] for row in rows]
        assert trimtab.load(source).about["verdict"] == "supported"
    with pytest.raises(BadInput, match="this model is not that one"):
        trimtab.load("shipped").apply(planted.model(seed=1))


def test_an_export_that_behaves_otherwise_is_not_made(tmp_path, weights, monkeypatch):
    result_of(
        "run",
        path := planted.write_study(tmp_path, weights, planted.rows(seed=8), name="faulty", steer={"layers": [2]}),
    )
    real = baking.bake
    monkeypatch.setattr(
        baking, "bake", lambda layout, edit: (real(layout, edit), layout.decoder.norm.weight.mul_(1.05))
    )
    with torch.no_grad():
        error = result_of("export", path, "--format", "hf", "--to", tmp_path / "out", code=1)["error"]
    assert "does not behave as evaluated" in error
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "to", "cause"),
    [
        ("lora", "out", "an adapter can ablate, but not add. These can: gguf, hf, safetensors."),
        ("onnx", "out", "The formats are gguf, hf, lora, safetensors"),
        ("gguf", "pairs.csv", "overwrites nothing"),
        ("hf", "m", "overwrites nothing"),
        ("hf", "m/inner", "inside the original model's folder"),
        ("gguf", "pairs.csv/below", "could not be written"),
    ],
)
def test_what_cannot_be_written_is_refused_and_nothing_changes(study, name, to, cause):
    folder = study[0].parent
    before = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
    done = command("export", study[0], "--format", name, "--to", folder / to)
    assert (done.exit_code, cause in done.stderr) == (2, True), done.output
    assert {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")} == before


def test_chat_shows_both_replies_side_by_side(study):
    row = next(row for row in study[1]["replies"] if row["reply"] != row["reply_after"])
    shown = CliRunner().invoke(app, ["chat", "shipped", "--tokens", "6"], input=f"{row['prompt']}\nw1\n").stdout
    assert shown.count("Original") == 2
    assert [row["reply"], row["reply_after"]] in [
        [cell.strip() for cell in line.split("│")[1:3]] for line in shown.splitlines()
    ]
