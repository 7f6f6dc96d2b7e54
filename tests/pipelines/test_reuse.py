"""A file that trimtab wrote brings along the rows that it was fitted and chosen on."""

import shutil
from pathlib import Path

import forks
import numpy as np
import planted
import pytest
import tiny
from commands import result_of, trimtab
from releases import source_of
from safetensors.numpy import save_file

from trimtab.core.edit import Edit, header_of
from trimtab.core.errors import BadInput
from trimtab.data.fitted_rows import FITTED_ON
from trimtab.export.importing import read_provenance
from trimtab.graph import sources
from trimtab.pipelines.checking import check_study
from trimtab.resources.home import Home

LINES = planted.rows(150)
FILES = ["export.safetensors", "export.gguf", "edit.safetensors", "direction.safetensors"]
SMALL = {"layers": [2], "strengths": [0.5], "kl_budget": 100}


def importing(folder, weights, file, lines=LINES, name="importer", **keys):
    keys = {"data": None, "direction": str(file), "prompts": "pairs.csv", **keys}
    return planted.write_study(folder, weights, lines, name=name, steer={"strengths": [1], "kl_budget": 100}, **keys)


def heldout_prompts(study, home):
    return set(planted.built(study, home, "heldout_split").verified("heldout_split").rows["prompt"])


def copy_from_mlflow(home, folder):
    for name in ("edit.safetensors", "direction.safetensors"):
        shutil.copy(next((home.root / "mlflow").rglob(name)), folder)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, weights):
    """A folder with a study, its own home, and each of the files that can be imported."""
    folder = tmp_path_factory.mktemp("exported")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(folder / "home"))
        result_of("run", study := planted.write_study(folder, weights, LINES, steer=SMALL))
        for form in ("safetensors", "gguf"):
            result_of("export", study, "--format", form, "--to", folder / f"export.{form}")
    copy_from_mlflow(Home(folder / "home"), folder)
    return folder


@pytest.fixture(scope="module")
def unused(exported):
    return heldout_prompts(exported / "study.yaml", Home(exported / "home"))


@pytest.mark.parametrize("file", FILES)
def test_only_rows_that_were_never_used_are_held_out_in_another_home(exported, unused, file, tmp_path, weights, home):
    assert heldout_prompts(importing(tmp_path, weights, exported / file), home) == unused
    assert not any(line["prompt"].encode() in (exported / file).read_bytes() for line in LINES)


def test_a_file_without_the_record_is_known_only_to_its_own_home(exported, unused, tmp_path, weights, home):
    header = header_of(exported / "export.safetensors")
    del header[FITTED_ON]
    Edit.load(exported / "export.safetensors").save(tmp_path / "old.safetensors", header)
    study = importing(tmp_path, weights, "old.safetensors")
    assert heldout_prompts(study, Home(exported / "home")) == unused
    assert heldout_prompts(study, home) > unused


def test_used_rows_are_refused_where_too_few_others_are_left_or_in_a_transfer_set(
    exported, unused, tmp_path, weights, home
):
    used = [line | {"prompt": line["prompt"].upper() + "?"} for line in LINES if line["prompt"] not in unused]
    with pytest.raises(BadInput, match=r"pairs.csv, rows \d.*leaves 0 held-out groups.*Give `prompts`"):
        check_study(importing(tmp_path, weights, exported / "export.gguf", used), home)

    planted.write_csv(tmp_path / "other.csv", [{"prompt": "w1 w2"}, {"prompt": used[0]["prompt"]}])
    evaluate = {"prose": None, "transfer": {"other": "other.csv"}}
    study = importing(tmp_path, weights, exported / "export.gguf", planted.rows(60, seed=1), evaluate=evaluate)
    with pytest.raises(BadInput, match=r"other.csv, rows 3: the imported direction was fitted"):
        check_study(study, home)


def test_a_damaged_record_is_refused(exported, tmp_path):
    edit = Edit.load(exported / "export.safetensors")
    edit.save(tmp_path / "bad.safetensors", {FITTED_ON: {"hashes": "AAAA", "complete": True}})
    with pytest.raises(BadInput, match=r"bad.safetensors .* damaged\. Export it again"):
        read_provenance(tmp_path / "bad.safetensors")


def test_the_report_the_audit_and_the_next_export_know_of_imported_rows(exported, unused, tmp_path, weights):
    save_file({"layer.1": np.ones(tiny.WIDTH, np.float32)}, tmp_path / "foreign.safetensors")
    files = [str(exported / "export.gguf"), "foreign.safetensors"]
    some = LINES[:100]
    study = importing(tmp_path, weights, None, some, name="mixed", direction={"files": files})
    page = Path(result_of("run", study)["report"]).read_text()
    assert "prompts were kept out of the held-out split" in page
    assert "It is unknown which rows" in page

    audit = result_of("audit", study)
    assert audit["passed"]
    assert audit["heldout_reached_a_fit_or_choice"] is None
    assert len(audit["imports_of_unknown_origin"]) == 1
    assert "It is unknown which rows" in trimtab("audit", study).output

    result_of("export", study, "--format", "safetensors", "--to", tmp_path / "again.safetensors")
    first, again = (read_provenance(path).fitted_on for path in (exported / FILES[0], tmp_path / "again.safetensors"))
    assert again.hashes >= first.hashes
    assert first.is_complete
    assert not again.is_complete


@pytest.mark.reproduce
def test_the_audit_finds_imported_rows_that_were_held_out(exported, tmp_path, weights, monkeypatch):
    result_of("run", sound := importing(tmp_path, weights, exported / "export.gguf", name="sound"))
    assert result_of("audit", sound, "--bundle", tmp_path / "sound.zip")["heldout_reached_a_fit_or_choice"] is False
    assert result_of("audit", tmp_path / "sound.zip", "--replay")["heldout_reached_a_fit_or_choice"] is False
    assert result_of("nightly", sound)["nights"][0]["passed"]

    monkeypatch.setattr(sources, "_kept_out_of_heldout", lambda rows, used: rows)
    result_of("run", leaky := importing(tmp_path, weights, exported / "export.gguf", name="leaky"))
    audit = result_of("audit", leaky, code=1)
    assert audit["heldout_reached_a_fit_or_choice"] is True
    assert any("imports was fitted on" in fault for fault in audit["faults"])


@pytest.mark.reproduce
def test_an_earlier_releases_files_are_recognised_and_its_nights_keep_its_splits(tmp_path, weights, monkeypatch):
    copies = [line | {"prompt": f"w0 {line['prompt']}"} for line in LINES]
    study = planted.write_study(tmp_path, weights, LINES + copies, steer={"layers": [2]})
    commands = [["run", study], ["promote", study, "--why", "good"]]
    commands += [["export", study, "--format", f, "--to", tmp_path / f"export.{f}"] for f in ("safetensors", "gguf")]
    old = Home(tmp_path / "old")
    forks.output_of(*commands, environment={"TRIMTAB_HOME": old.root}, source=source_of("0.2.0", tmp_path / "source"))
    copy_from_mlflow(old, tmp_path)
    monkeypatch.setenv("TRIMTAB_HOME", str(old.root))

    (night,) = result_of("nightly", study)["nights"]
    assert night["passed"]
    assert "the held-out rows" not in night["changes"]

    fresh = planted.rows(60, seed=1)
    for file in FILES:
        assert FITTED_ON.encode() not in (tmp_path / file).read_bytes()
        importer = importing(tmp_path / "next", weights, tmp_path / file, LINES + fresh)
        run = planted.built(importer, old, "prompt_set")
        assert run.verified("imported").fitted_on.is_complete
        assert run.verified("prompt_set").result.kept_out_of_heldout > 20
