"""An export is refused unless every runtime reads it, or the user names one that does."""

import json
from pathlib import Path

import numpy as np
import planted
import pytest
import tiny
from commands import result_of
from edits import SEQUENCES, ablate, add, close
from safetensors.numpy import load_file

from trimtab import export
from trimtab.core.edit import Edit, Step
from trimtab.core.errors import BadInput
from trimtab.export.reloading import logprobs_here
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec

ALL = ("transformers", "vllm", "llama.cpp")
EDITS = {
    "ablation": ablate(1),
    "ablation of blocks": Edit(ablate(1).steps[1:]),
    "addition": add(2, 1),
    "head shift": Edit((Step.along(np.ones(64), 1, beta=1, site="heads"),)),
}


def source_of(folder, family, tied, **keys):
    config = tiny.EVERY_FAMILY[family]()
    config.tie_word_embeddings = tied
    config.save_pretrained(folder)
    return locate(ModelSpec(id=str(folder), **keys), weights=False)


def runtimes(name, edit, source, runtime=None):
    try:
        return export.runtimes_for(export.Export(format=name, runtime=runtime), EDITS[edit], source)
    except BadInput:
        return ()


@pytest.mark.parametrize(
    ("family", "tied", "edit", "name", "able"),
    [
        ("llama", True, "ablation", "hf", ALL),
        ("llama", True, "addition", "hf", ALL),
        ("llama", True, "head shift", "hf", ALL),
        ("llama", False, "ablation", "lora", ALL),
        ("llama", True, "ablation of blocks", "lora", ALL),
        ("llama", True, "ablation", "lora", ("transformers", "vllm")),
        ("mistral", False, "ablation", "lora", ("transformers", "llama.cpp")),
        ("gemma2", True, "ablation", "hf", ("transformers",)),
        ("gemma2", True, "ablation", "lora", ("transformers",)),
        ("gemma2", True, "ablation of blocks", "hf", ALL),
        ("gemma2", True, "head shift", "hf", ("transformers", "vllm")),
        ("qwen3", False, "head shift", "hf", ("transformers",)),
        ("olmo2", False, "head shift", "hf", ("transformers",)),
    ],
)
def test_an_export_is_made_only_for_runtimes_that_read_it(tmp_path, family, tied, edit, name, able):
    source = source_of(tmp_path, family, tied)
    assert tuple(runtime for runtime in ALL if runtime in runtimes(name, edit, source, runtime)) == able
    assert runtimes(name, edit, source) == (ALL if able == ALL else ())


def test_an_unlisted_family_gets_only_changed_values_unless_a_runtime_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "arcee", "tie_word_embeddings": false}')
    source = locate(ModelSpec(id=str(tmp_path), layout="llama"), weights=False)
    assert runtimes("hf", "ablation", source) == ALL
    for name, edit, runtime in [
        ("hf", "addition", "transformers"),
        ("lora", "ablation", "transformers"),
        ("gguf", "addition", "llama.cpp"),
    ]:
        assert (runtimes(name, edit, source), runtimes(name, edit, source, runtime)) == ((), (runtime,))


@pytest.mark.parametrize(
    ("family", "name", "keys", "cause"),
    [
        ("gemma2", "hf", {"steer": {"edit": "ablate"}}, "no longer tied"),
        ("qwen3", "hf", {"extract": {"heads": [2]}}, "a bias on the attention's output"),
        ("llama", "lora", {"steer": {"edit": "ablate"}}, "Or use the format hf"),
    ],
)
def test_check_refuses_a_studys_export_until_it_names_its_runtime(tmp_path, family, name, keys, cause):
    source_of(model := tmp_path / "model", family, tied=True)
    tiny.tokenizer().save_pretrained(model)
    study = planted.write_study(tmp_path, model, planted.rows(60), export=[name], **keys)
    error = result_of("check", study, code=2)["error"]
    assert cause in error and "--runtime" in error
    named = [{"format": name, "runtime": "transformers"}]
    study = planted.write_study(tmp_path, model, planted.rows(60), export=named, **keys)
    assert result_of("check", study)["sections"] == ["steer"]


def test_an_adapter_for_vllm_changes_a_tied_embedding_by_low_rank_and_names_the_option(tmp_path):
    model = tiny.model()
    model.config.tie_word_embeddings = True
    model.tie_weights()
    source = locate(ModelSpec(id=str(tiny.save(tmp_path / "model", model)), dtype="float32", device="cpu"))
    about, scores = {"verdict": "supported", "model": {"id": "tiny", "revision": None}}, {}
    for runtime in ("transformers", "vllm"):
        wanted = export.Export(format="lora", runtime=runtime)
        readers, notes = export.runtimes_for(wanted, ablate(1), source), export.notes_for(wanted, ablate(1), source)
        (folder := tmp_path / runtime).mkdir()
        export.EXPORTERS["lora"]().write(folder, export.ExportRequest(ablate(1), source, about, {}, readers, notes))
        scores[runtime] = logprobs_here("lora", folder, source, SEQUENCES)
    close(scores["vllm"], scores["transformers"])
    assert json.loads(Path(folder, "adapter_config.json").read_text())["modules_to_save"] is None
    assert all(".lora_" in name for name in load_file(folder / "adapter_model.safetensors"))
    card = (folder / "README.md").read_text()
    assert "It is for vllm. Start vLLM with `--enable-lora-embedding-modules`" in card
