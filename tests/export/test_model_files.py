"""Which of a folder's files are fingerprinted and exported, and what an exported configuration says."""

import json
import shutil

import huggingface_hub
import planted
import pytest
import tiny
from commands import trimtab as command
from edits import ablate, add
from huggingface_hub.utils import filter_repo_objects

from trimtab.core.errors import BadInput
from trimtab.core.hashing import file_digest
from trimtab.export import EXPORTERS, ExportRequest
from trimtab.model.locating import locate
from trimtab.model.source import fingerprint_of
from trimtab.model.spec import ModelSpec

ABOUT = {"verdict": "supported", "model": {"id": "tiny", "revision": None}}
STRAY = ["train_data.json", "notes.txt", "email.jinja", "topics.model", "license_keys.txt", "model_old.safetensors"]
LICENCES = ["LICENSE", "LICENSE.txt", "LICENSE-MODEL", "NOTICE", "Notice.txt", "USE_POLICY.md"]


@pytest.fixture
def folder(tmp_path, weights):
    return shutil.copytree(weights, tmp_path / "model")


def write(folder, *names, text="{}"):
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def located(folder, **keys):
    return locate(ModelSpec(id=str(folder), **{"dtype": "float32", **keys}))


def exported(source, to, name="hf", edit=None):
    to.mkdir()
    EXPORTERS[name]().write(to, ExportRequest(edit or ablate(1), source, ABOUT, {}))
    return to


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_stray_files_and_licences_are_not_fingerprinted(folder):
    clean = located(folder)
    write(folder, *STRAY, *LICENCES)
    assert located(folder).provenance == clean.provenance


def test_a_stored_table_that_lists_stray_files_gives_todays_fingerprint(folder):
    write(folder, *STRAY, "LICENSE.txt")
    stored = {path.name: file_digest(path) for path in folder.iterdir()}
    assert fingerprint_of(stored) == located(folder).fingerprint


@pytest.mark.parametrize(
    "name",
    [
        "chat_template.json",
        "additional_chat_templates/default.jinja",
        "vocab.json",
        "merges.txt",
        "tokenizer.model",
        "tekken.json",
        "added_tokens.json",
        "preprocessor_config.json",
    ],
)
def test_a_file_that_transformers_reads_is_fingerprinted(folder, name):
    before = located(folder).fingerprint
    write(folder, name)
    assert located(folder).fingerprint != before


def test_every_shard_that_the_index_names_is_fingerprinted(folder):
    index = {"weight_map": {"a": "model-1.safetensors", "b": "extra.safetensors"}}
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    write(folder, "extra.safetensors")
    write(folder, "model.safetensors.index.json", text=json.dumps(index))
    assert {"model-1.safetensors", "extra.safetensors"} <= located(folder).files.keys()
    write(folder, "model.safetensors.index.json", text=json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(BadInput, match="no safetensors file beside it"):
        located(folder)


def test_an_export_holds_the_licences_and_no_stray_file(folder, tmp_path):
    own = names_in(folder)
    write(folder, *STRAY, *LICENCES)
    assert names_in(exported(located(folder), tmp_path / "hf")) == {*own, *LICENCES, "README.md"}
    adapter = {"adapter_config.json", "adapter_model.safetensors", "README.md"}
    assert names_in(exported(located(folder), tmp_path / "lora", "lora")) == {*adapter, *LICENCES}


def test_remote_code_is_fingerprinted_and_only_what_it_uses_is_exported(folder, tmp_path):
    own = names_in(folder)
    write(folder, "preprocessor_config.json", text='{"auto_map": {"AutoProcessor": "processing_own.Own"}}')
    write(folder, "processing_own.py", text="from .words import WORDS\n")
    write(folder, "words.py", text='WORDS = "words.txt"\n')
    write(folder, "words.txt", "train.py", "notes.txt")
    used = {"preprocessor_config.json", "processing_own.py", "words.py", "words.txt"}
    source = located(folder, trust_remote_code=True)
    assert used <= source.files.keys()
    assert names_in(exported(source, tmp_path / "out")) == own | used | {"README.md"}


def test_a_hub_models_licences_are_fetched_for_its_export(folder, tmp_path, monkeypatch):
    own = names_in(folder)
    write(folder, *LICENCES, "train_data.json")
    (snapshot := tmp_path / ("0" * 40)).mkdir()

    def download(repository, allow_patterns, ignore_patterns=None, **_):
        for name in filter_repo_objects(
            names_in(folder), allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
        ):
            shutil.copyfile(folder / name, snapshot / name)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert names_in(exported(located("someone/tiny"), tmp_path / "out")) == {*own, *LICENCES, "README.md"}


@pytest.mark.parametrize(
    ("edit", "dtype", "changed"),
    [
        (ablate(1), "bfloat16", {"tie_word_embeddings": False}),
        (add(2, 1), "bfloat16", {"mlp_bias": True}),
        (add(2, 1), "float32", {"mlp_bias": True, "torch_dtype": "float32"}),
    ],
)
def test_an_exports_configuration_is_the_originals_with_only_what_changed(tmp_path, edit, dtype, changed):
    model = tiny.model()
    model.config.tie_word_embeddings = True
    model.tie_weights()
    folder = tiny.save(tmp_path / "model", model)
    original = {key: value for key, value in config_of(folder).items() if key not in ("rope_parameters", "dtype")}
    original |= {
        "rope_theta": 500000.0,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "torch_dtype": "bfloat16",
        "transformers_version": "4.45.0",
    }
    write(folder, "config.json", text=json.dumps(original))
    assert config_of(exported(located(folder, dtype=dtype), tmp_path / "out", edit=edit)) == original | changed


@pytest.mark.parametrize("role", ["model", "judge", "classifier"])
def test_a_folder_with_both_a_model_and_an_adapter_is_refused(folder, tmp_path, weights, role):
    write(folder, "adapter_config.json", "adapter_model.safetensors")
    steer = {
        "judge": {"judge": {"rubric": "Sad?", "model": str(folder)}},
        "classifier": {"behaviour": {"classifier": str(folder), "label": "sad"}},
    }.get(role)
    study = planted.write_study(tmp_path, folder if role == "model" else weights, planted.rows(60), steer=steer)
    done = command("check", study, "--json")
    assert done.exit_code == 2, done.output
    assert "adapter_config.json" in done.stdout and "folders of their own" in done.stdout
