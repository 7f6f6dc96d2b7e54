import hashlib
import json
import random
import shutil
import zipfile
from contextlib import contextmanager
from pathlib import Path

import planted
import pytest
from commands import result_of, trimtab
from ssh_keys import fingerprint, new_key, public, without_the_users_agent

from trimtab.audit.approval import Approval
from trimtab.audit.collecting import garbage
from trimtab.audit.lineage import Lineage
from trimtab.audit.seal import seal
from trimtab.audit.ssh import SigningKey
from trimtab.core.artifact import Artifact, Recipe
from trimtab.core.files import sealed, unsealed
from trimtab.core.result import Result
from trimtab.core.storage import Storage
from trimtab.core.store import Store, now
from trimtab.pipelines.auditing import audit
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry
from trimtab.resources.run_resources import RunResources


@pytest.fixture(scope="module")
def own_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(tmp_path_factory.mktemp("audited")))
        yield Home.from_environment()


@pytest.fixture(scope="module")
def study(tmp_path_factory, weights, own_home):
    path = planted.write_study(tmp_path_factory.mktemp("study"), weights)
    return path, result_of("run", path)


@contextmanager
def one_byte_changed(path, at):
    content = path.read_bytes()
    at %= len(content)
    path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
    yield
    path.write_bytes(content)


def test_one_changed_byte_in_any_stored_file_fails_the_audit_and_is_named(study, own_home):
    files = [
        p for p in sorted(own_home.store.root.rglob("*")) if p.is_file() and p.parent.name not in (".drafts", "studies")
    ]
    draw = random.Random(0)
    assert len(files) > 150
    for path in files:
        with one_byte_changed(path, draw.randrange(10**9)):
            found = audit(own_home, "study")
        assert not found["passed"], path
        assert str(path.relative_to(own_home.store.root)) in " ".join(found["faults"])


def test_an_audit_starts_from_a_study_a_copied_report_or_a_version(study, tmp_path):
    path, result = study
    copy = Path(shutil.copy(result["report"], tmp_path))
    for target in (path, "study", copy, result["steer"]["direction"], "models:/study@chosen", "models:/study/1"):
        found = result_of("audit", target)
        assert found["heldout_reached_a_fit_or_choice"] is False
        assert result["data"]["fingerprint"] in [data["fingerprint"] for data in found["data"]]
    origin = found["artifacts"][-1]["origin"]
    assert all(origin[name] for name in ("user", "code", "libraries", "hardware", "dagster_run"))
    assert "chat_template.jinja" in found["models"][0]["configuration_tokenizer_and_template"]
    with one_byte_changed(copy, 500):
        assert "matches no report" in result_of("audit", copy, code=1)["faults"][0]
    assert "No held-out row reached" in trimtab("audit", "study").stdout


def test_a_choice_that_saw_held_out_rows_is_found(study, home):
    def choice(ctx, rows):
        """The runner would refuse this stage, so its record is written as other code could have written it."""
        return ctx.made(Artifact, Recipe("cheat", "1", {"rows": rows}), lambda _: Result(), {"role": "fit"})

    run = planted.built(study[0], home, "heldout_split")
    for name, fault in (
        ("heldout_split", "is an input of a fit or a choice"),
        ("contrast_set", "read a whole data set"),
    ):
        cheat = choice(run.ctx, run.verified(name)).reference
        assert fault in " ".join(Lineage.of(home.store.storage, [cheat]).leaks(cheat))


def test_a_bundle_is_verified_with_no_home_and_every_byte_counts(study, tmp_path, home):
    made = result_of("audit", "study", "--bundle", bundle := tmp_path / "evidence.zip")
    found = audit(home, str(bundle))
    assert (found["passed"], found["bundle"], found["data"]) == (True, made["bundle"], made["data"])
    with zipfile.ZipFile(bundle) as archive:
        member = next(info for info in archive.infolist() if info.filename.endswith("edit.safetensors"))
    with one_byte_changed(bundle, member.header_offset + 400):
        assert member.filename in " ".join(result_of("audit", bundle, code=1)["faults"])
    size = bundle.stat().st_size
    draw = random.Random(0)
    for at in [*range(0, 60, 3), *range(size - 90, size, 2), *draw.sample(range(size - 9000, size), 40)]:
        with one_byte_changed(bundle, at):
            found = audit(home, str(bundle))
        assert not found["passed"]
        assert "evidence.zip" in " ".join(found["faults"])
    assert audit(home, str(bundle), replay=True)["passed"]


def test_a_replay_recomputes_and_notices_a_different_result(study, monkeypatch):
    assert [one["passed"] for one in result_of("audit", "study", "--replay")["replay"]] == [True] * 6
    from trimtab.backends.exact.engine import Engine

    unembed = Engine.unembed
    monkeypatch.setattr(Engine, "unembed", lambda *arguments: 1.1 * unembed(*arguments))
    assert "Replay: Held-out KL" in " ".join(result_of("audit", "study", "--replay", code=1)["faults"])


def test_what_depends_on_a_data_set_or_model_is_listed(study, weights, tmp_path):
    def stages(source):
        return {one["artifact"]["stage"] for one in result_of("audit", source, "--dependents")["dependents"]}

    renamed = shutil.copy(study[0].with_name("pairs.csv"), tmp_path / "renamed.csv")
    assert stages(renamed) == stages(weights) == {"directions", "report"}
    assert stages(study[0].with_name("neutral.csv")) == {"report"}
    assert stages("some/other-model") == set()


def test_promotion_needs_a_sound_audit_and_records_who_and_why(study, own_home):
    client = ModelRegistry(own_home).client
    source = client.get_model_version_by_alias("study", "chosen").source.removeprefix("file://")
    for path in (next(own_home.store.root.glob("train_split/*/rows.parquet")), Path(source, "direction.safetensors")):
        with one_byte_changed(path, -20):
            assert path.name in result_of("promote", "study", "--why", "fine", code=1)["error"]
    assert "approved" not in client.get_registered_model("study").aliases
    assert (
        result_of("promote", study[0], "--why", "reviewed", "--by", "safety")["direction"]
        == study[1]["steer"]["direction"]
    )
    tags = client.get_model_version_by_alias("study", "approved").tags
    assert (tags["approved_by"], tags["approved_why"]) == ("safety", "reviewed")
    assert result_of("audit", "models:/study@approved")["passed"]


def test_a_result_that_is_not_supported_is_not_promoted(study, weights, tmp_path):
    result_of("run", path := planted.write_study(tmp_path, weights, name="loud", steer={"strengths": [2]}))
    assert "Its verdict is nothing_qualifies" in result_of("promote", path, "--why", "please", code=1)["error"]


def test_gc_shows_first_waits_for_runs_and_keeps_what_audits_need(study, own_home):
    before = own_home.store.storage.sizes()
    shown = result_of("gc")
    assert own_home.store.storage.sizes() == before
    with RunResources.open(own_home, "busy"):
        assert "in progress" in result_of("gc", "--yes", code=1)["error"]
    assert result_of("gc", "--yes") == shown | {"deleted": True}
    assert sum(before.values()) - sum(own_home.store.storage.sizes().values()) == shown["bytes"]
    assert "activation_shard" in shown["kinds"]
    for target in ("study", "models:/study/1", "models:/study@chosen"):
        assert result_of("audit", target)["caches_freed"] > 0
    assert result_of("run", study[0])["report"] == study[1]["report"]


def test_a_rerun_mends_mlflows_files_and_the_ledger(study, own_home):
    artifacts = own_home.root / "mlflow/artifacts/study"
    for path in [*artifacts.rglob("*.safetensors"), own_home.store.root / "ledger/studies/study.json"]:
        path.write_bytes(path.read_bytes()[:-1])
    assert "edit.safetensors, in MLflow" in " ".join(result_of("audit", "models:/study@chosen", code=1)["faults"])
    result_of("run", study[0])
    assert result_of("audit", "study")["passed"]


def test_gc_spares_other_tools_files_and_results_from_before_a_store_was_shared(study, own_home, tmp_path):
    (foreign := tmp_path / "bucket/1" / ("a" * 32) / "artifacts").mkdir(parents=True)
    (foreign / "direction.safetensors").write_text("theirs")
    shared, local = garbage(Store(own_home.store.root, Storage.at(f"file://{tmp_path}/bucket")))
    assert not shared.sizes
    assert local.sizes == garbage(own_home.store)[0].sizes


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with the keys of ada and of a stranger, and a file `allowed` that lists only ada."""
    folder = tmp_path_factory.mktemp("keys")
    new_key(folder / "stranger")
    (folder / "allowed").write_text(f"ada@example.org {public(new_key(folder / 'ada'))}\n")
    with pytest.MonkeyPatch.context() as patch:
        without_the_users_agent(patch)
        yield folder


@pytest.fixture(scope="module")
def signed(study, keys):
    """A signed bundle of a result that has a signed approval."""
    why = "Read it.\n\nThe verdict\n\x1b[2J"
    assert result_of("promote", "study", "--why", why, "--sign", keys / "ada")["key"] == fingerprint(keys / "ada")
    result_of("audit", "study", "--bundle", keys / "signed.zip", "--sign", keys / "ada")
    return keys / "signed.zip"


def members_of(bundle):
    with zipfile.ZipFile(bundle) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def repacked(path, members, key=None, comment=None):
    """A bundle with a correct seal. It is signed anew with `key`, or has the signature of another's `comment`."""
    with zipfile.ZipFile(path, "w") as archive:
        archive.comment = comment or b""
        for name, content in members.items():
            archive.writestr(name, content)
    if comment:
        content = path.read_bytes()[:-64]
        path.write_bytes(content + hashlib.sha256(content).hexdigest().encode())
    else:
        seal(path, SigningKey.at(key) if key else None)
    return path


def faults_under(signers, target):
    return " ".join(result_of("audit", target, "--signers", signers, code=1)["faults"])


def test_a_signed_bundle_and_its_approval_are_verified_with_no_home(signed, keys, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "home"))
    found = result_of("audit", signed, "--signers", keys / "allowed")
    by_ada = {"state": "signer_allowed", "key": fingerprint(keys / "ada"), "signer": "ada@example.org"}
    assert found["signature"] == found["approval"]["signature"] == by_ada
    shown = trimtab("audit", signed).stdout
    assert shown.count("The signer was NOT checked") == 2
    assert "\x1b" not in shown
    assert "no bundle" in result_of("audit", tmp_path / "missing.zip", code=2)["error"]
    assert not (tmp_path / "home").exists()


def test_a_bundle_starts_with_a_readme_and_the_report_and_both_are_verified(signed, study, tmp_path):
    members = members_of(signed)
    assert list(members)[:2] == ["README.txt", "report.html"]
    assert members["report.html"] == Path(study[1]["report"]).read_bytes()
    readme = members["README.txt"].decode()
    for words in ("The verdict is: supported.", "trimtab audit signed.zip --signers", "This result was approved"):
        assert words in readme
    assert readme.splitlines().count("The verdict") == 1  # The reason for the approval cannot add a heading.
    for name in ("README.txt", "report.html"):
        changed = repacked(tmp_path / "changed.zip", members | {name: members[name] + b" "})
        assert result_of("audit", changed, code=1)["faults"] == [f"{name} is missing or has changed."]


def test_a_change_fails_a_signed_bundle_though_its_hashes_and_seal_are_made_again(signed, keys, tmp_path):
    members = members_of(signed)
    manifest = unsealed(members["bundle.json"], "")
    members["report.html"] = members["report.html"].replace(b"supported", b"supporter", 1)
    manifest["files"]["report.html"] = hashlib.sha256(members["report.html"]).hexdigest()
    members["bundle.json"] = sealed(manifest)
    with zipfile.ZipFile(signed) as archive:
        kept = repacked(tmp_path / "kept.zip", members, comment=archive.comment)
    (fault,) = result_of("audit", kept, code=1)["faults"]
    assert "kept.zip does not match its signature" in fault
    stripped = repacked(tmp_path / "stripped.zip", members)
    assert "The bundle is NOT signed" in trimtab("audit", stripped).stdout
    assert "stripped.zip is not signed" in faults_under(keys / "allowed", stripped)
    theirs = repacked(tmp_path / "theirs.zip", members, keys / "stranger")
    assert f"{fingerprint(keys / 'stranger')}, which is not in allowed" in faults_under(keys / "allowed", theirs)


def test_an_approval_in_a_bundle_is_checked_apart_from_the_bundles_signer(signed, keys, tmp_path):
    members = members_of(signed)
    manifest = unsealed(members["bundle.json"], "")
    manifest["approval"]["why"] = "Never said"
    changed = repacked(tmp_path / "changed.zip", members | {"bundle.json": sealed(manifest)}, keys / "ada")
    assert "The approval does not match its signature" in faults_under(keys / "allowed", changed)


def test_a_signed_approval_is_found_from_its_result_and_cannot_be_edited(signed, keys, study, own_home):
    for target in ("study", "models:/study@approved", study[1]["report"]):
        found = result_of("audit", target, "--signers", keys / "allowed")
        assert found["approval"]["signature"]["signer"] == "ada@example.org"
    assert "not an approved result" in faults_under(keys / "allowed", "models:/study/1")
    entry = own_home.history("study").approved
    path = max(own_home.store.root.glob("ledger/promotions/study/*.json"))
    original = path.read_bytes()
    changes = {"why": "x", "by": "x", "time": "2999", "direction": "models:/study/1"}
    for name, value in changes.items():
        path.write_bytes(sealed(entry | {name: value}))
        assert "does not match its signature" in " ".join(audit(own_home, "study")["faults"]), name
    path.write_bytes(original)


def test_a_failed_signing_leaves_no_approval_and_no_bundle(signed, keys, own_home, tmp_path):
    (lone := tmp_path / "lone.pub").write_text(public(keys / "ada"))
    registry, before = ModelRegistry(own_home), own_home.history("study").promotions()
    tags = registry.tags_of(before[-1]["direction"])
    assert "was not promoted" in result_of("promote", "study", "--why", "new", "--sign", lone, code=2)["error"]
    assert own_home.history("study").promotions() == before
    assert registry.tags_of(before[-1]["direction"]) == tags
    error = result_of("audit", "study", "--bundle", tmp_path / "a.zip", "--sign", lone, code=2)["error"]
    assert "could not sign" in error
    assert list(tmp_path.iterdir()) == [lone]
    assert "needs --bundle" in result_of("audit", "study", "--sign", lone, code=2)["error"]


def test_an_unsigned_or_a_strangers_approval_fails_where_signers_are_given(signed, keys, tmp_path):
    result_of("promote", "study", "--why", "mine now", "--sign", keys / "stranger")
    assert "which is not in allowed" in faults_under(keys / "allowed", "models:/study@approved")
    again = result_of("promote", "study", "--why", "in a hurry")
    assert (again["kept"], again["why"], again["key"]) == (True, "mine now", fingerprint(keys / "stranger"))

    history = Home.from_environment().history("study")
    unsigned = Approval.from_json(history.approved).model_copy(update={"signature": None, "time": now()})
    history.add_promotion(unsigned.to_json())
    shown = trimtab("audit", "study", "--bundle", tmp_path / "a.zip", "--sign", keys / "ada").stdout
    assert "needs the approval to be signed too" in shown
    for target in ("study", tmp_path / "a.zip"):
        assert "The approval is not signed" in faults_under(keys / "allowed", target)


@pytest.fixture(scope="module")
def page(study, keys):
    """The page of a result that is later than the approved one, and that has a nightly run."""
    result_of("promote", "study", "--why", "good", "--sign", keys / "ada")
    result_of("nightly", "study")
    return Path(result_of("run", study[0], "--set", "description=Another result")["report"])


def test_a_bundle_has_the_latest_night_and_says_when_its_report_is_not_the_approved_one(page, tmp_path):
    result_of("audit", "study", "--bundle", tmp_path / "later.zip")
    members = members_of(tmp_path / "later.zip")
    stored = members[f"report/{page.parent.name}/report.html"]
    assert members["report.html"] == page.read_bytes() != stored
    assert json.loads(page.with_suffix(".json").read_bytes())["nights"]
    readme = " ".join(members["README.txt"].decode().split())
    assert "is NOT the approved one" in readme
    assert "last tested again" in readme
    done = trimtab("audit", tmp_path / "later.zip")
    assert done.exit_code == 0
    assert "NOT of the latest result" in done.stdout


def test_a_signed_approval_cannot_be_moved_to_another_result(page, keys, own_home):
    assert "not an approved result" in faults_under(keys / "allowed", page)
    history = own_home.history("study")
    path = max(own_home.store.root.glob("ledger/promotions/study/*.json"))
    path.write_bytes(sealed(history.approved | {"artifact": history.latest["artifact"]}))
    assert "The approval does not match its signature" in faults_under(keys / "allowed", page)
