import hashlib
import subprocess
import sys
import time
import zipfile

import pytest
from commands import started
from ssh_keys import fingerprint, new_key, public, without_the_users_agent

from trimtab.audit.approval import Approval
from trimtab.audit.seal import check_seal, seal
from trimtab.audit.signatures import check_signature
from trimtab.audit.ssh import AllowedSigners, SigningKey
from trimtab.core.artifact import Reference
from trimtab.core.errors import BadInput, Problem

MESSAGE, NAMESPACE = b"the evidence", "trimtab-bundle"


@pytest.fixture(autouse=True)
def no_agent(monkeypatch):
    without_the_users_agent(monkeypatch)


@pytest.fixture
def key(tmp_path):
    return new_key(tmp_path / "-a key; $(x)")


def checked(signature, folder, signers):
    (path := folder / "allowed").write_bytes(signers if isinstance(signers, bytes) else signers.encode())
    return check_signature("It", MESSAGE, signature, NAMESPACE, AllowedSigners.read(path))


def signed_zip(path, key):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a", "b")
    seal(path, SigningKey.at(key))
    return path


def faults_of(path, signers=None):
    try:
        with zipfile.ZipFile(path) as archive:
            return check_seal(path, archive.comment, signers)[0]
    except (zipfile.BadZipFile, NotImplementedError) as error:
        return [str(error)]


def test_one_changed_byte_fails_a_signed_zip_even_when_the_seal_is_made_again(key, tmp_path):
    path = signed_zip(tmp_path / "a.zip", key)
    (tmp_path / "allowed").write_text(f"ada {public(key)}")
    signers, content = AllowedSigners.read(tmp_path / "allowed"), path.read_bytes()[:-64]
    assert not faults_of(path, signers)
    changes = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(0, len(content), 3)]
    # ssh-keygen itself accepts these two: the format's version set to 0, and other white space.
    changes += [content.replace(b"U1NIU0lHAAAAAQ", b"U1NIU0lHAAAAAA"), content[:-1] + b" "]
    for changed in changes:
        path.write_bytes(changed + hashlib.sha256(changed).hexdigest().encode())
        assert faults_of(path, signers)


def test_a_signed_zip_is_verified_by_ssh_keygen_alone_as_the_manual_describes(key, tmp_path):
    path = signed_zip(tmp_path / "a.zip", key)
    with zipfile.ZipFile(path) as archive:
        comment = archive.comment
    (tmp_path / "signature").write_bytes(comment[:-64])
    (tmp_path / "allowed").write_text(f"ada {public(key)}")
    message = hashlib.sha256(path.read_bytes()[: -len(comment) - 2]).hexdigest().encode()
    command = ["ssh-keygen", "-Y", "verify", "-f", "allowed", "-I", "ada", "-n", "trimtab-bundle", "-s", "signature"]
    assert subprocess.run(command, input=message, cwd=tmp_path).returncode == 0


def test_the_statement_of_an_approval_keeps_its_bytes_so_that_stored_signatures_hold():
    report = Reference(stage="report", key="a" * 32, content="c")
    approval = Approval(time="t", study="s", artifact=report, direction="d", by="Zoë", why="w")
    assert approval.statement({"files": {"report.html": "1"}, "inputs": {"assets.edit": {"content": "2"}}}) == (
        b'{"by":"Zo\\u00eb","direction":"d","files":{"report.html":"1"},"format":1,"inputs":{"assets.edit":"2"},'
        b'"report":"report/' + b"a" * 32 + b'","study":"s","time":"t","why":"w"}'
    )


@pytest.mark.parametrize("kind", ["ed25519", "ecdsa"])
def test_a_signer_is_named_however_the_file_was_saved(tmp_path, kind):
    key, other = new_key(tmp_path / "key", kind), new_key(tmp_path / "other")
    signature = SigningKey.at(key).sign(MESSAGE, NAMESPACE)
    text = f'zoë@example.org namespaces="trimtab-*" {public(key)} laptop\n\n# Others\nbo {public(other)}'
    for saved in (text.encode(), text.replace("\n", "\r\n").encode("utf-8-sig")):
        found = checked(signature, tmp_path, saved)
        assert (found.signer, found.key, found.faults) == ("zoë@example.org", fingerprint(key), ())


@pytest.mark.parametrize(
    ("option", "reason"), [('namespaces="git"', "not permitted"), ('valid-before="20200101"', "has expired")]
)
def test_a_key_that_is_listed_for_another_use_or_time_is_not_allowed(key, tmp_path, option, reason):
    found = checked(SigningKey.at(key).sign(MESSAGE, NAMESPACE), tmp_path, f"ada {option} {public(key)}")
    assert found.state == "signer_not_allowed"
    assert reason in found.faults[0]


def test_a_signature_that_was_made_for_git_does_not_count(key, tmp_path):
    assert checked(SigningKey.at(key).sign(MESSAGE, "git"), tmp_path, f"ada {public(key)}").state == "invalid"


def test_a_malformed_file_of_signers_is_refused_with_its_line(key, tmp_path):
    good = f"ada {public(key)}\n"
    for content, cause in (
        (good + public(key), "line 2"),
        (good + f"\nAda Byron {public(key)}", "line 3"),
        (good + good[:40], "line 2"),
        (key.read_text(), "line 1"),
        ("# Nobody yet\n", "lists no signer"),
        (good.encode("utf-16"), "Save it as UTF-8"),
        (good * 20_000, "larger than 1 MiB"),
    ):
        with pytest.raises(BadInput, match=cause):
            checked(None, tmp_path, content)
    with pytest.raises(BadInput, match="No such file"):
        AllowedSigners.read(tmp_path / "missing")


def test_a_key_that_cannot_sign_is_refused_with_the_remedy(key, tmp_path, monkeypatch):
    (lone := tmp_path / "lone.pub").write_text(public(key))
    (notes := tmp_path / "notes").write_text("Not a key.")
    notes.chmod(0o600)
    key.chmod(0o644)
    for path, cause in ((tmp_path / "missing", "no key file"), (lone, "agent"), (notes, "private"), (key, "chmod 600")):
        with pytest.raises(BadInput, match=cause):
            SigningKey.at(path).sign(MESSAGE, NAMESPACE)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Problem, match="Install OpenSSH"):
        SigningKey.at(key)


def test_a_passphrase_with_no_terminal_fails_at_once_though_the_input_stays_open(tmp_path):
    key = new_key(tmp_path / "key", passphrase="open sesame")
    code = "import pathlib, sys, trimtab.audit.ssh as ssh; ssh.SigningKey.at(pathlib.Path(sys.argv[1])).sign(b'', 'n')"
    with started(sys.executable, "-c", code, key, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 1
        assert b"no terminal to ask for it on" in process.stderr.read()


def test_an_agent_signs_for_a_public_key(key, tmp_path, tmp_path_factory, monkeypatch):
    socket = tmp_path_factory.mktemp("agent") / "s"
    with started("ssh-agent", "-D", "-a", socket, stdout=subprocess.DEVNULL) as agent:
        while not socket.exists():
            assert agent.poll() is None
            time.sleep(0.01)
        monkeypatch.setenv("SSH_AUTH_SOCK", str(socket))
        subprocess.run(["ssh-add", "-q", key], check=True)
        key.unlink()
        signature = SigningKey.at(key.with_suffix(".pub")).sign(MESSAGE, NAMESPACE)
    assert checked(signature, tmp_path, f"ada {public(key)}").signer == "ada"
