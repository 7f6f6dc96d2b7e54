"""Make and check SSH signatures with OpenSSH's `ssh-keygen`, as git does, so that agents and hardware keys work."""

import base64
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.errors import BadInput, Problem

_BEGIN, _END = "-----BEGIN SSH SIGNATURE-----", "-----END SSH SIGNATURE-----"
_LINE_LENGTH = 70
_PREAMBLE = b"SSHSIG\0\0\0\1"
"""What every signature starts with: the format's name, and its version."""
_NOBODYS_KEY = b"\0\0\0\x33" + b"\0\0\0\x0bssh-ed25519" + b"\0\0\0\x20" + bytes(32)
"""An Ed25519 public key of zeros, with the length before each of its parts, as a signature holds it."""
_LARGEST_SIGNERS_FILE = 2**20
_SIGNATURE, _SIGNERS = "signature", "signers"
_HOW_TO_LIST = "Each line must have a name with no spaces, and then a public key: ada@example.org ssh-ed25519 AAAA..."


def _program() -> str:
    program = shutil.which("ssh-keygen")
    if program is None:
        raise Problem(
            "Signatures need the program ssh-keygen, which is not on the PATH. Install OpenSSH 8.2 or later. "
            "On Debian and Ubuntu, that is the package openssh-client."
        )
    return program


def _armoured(binary: bytes) -> str:
    """A signature as text, spelled as ssh-keygen writes it."""
    encoded = base64.b64encode(binary).decode()
    lines = [encoded[start : start + _LINE_LENGTH] for start in range(0, len(encoded), _LINE_LENGTH)]
    return "\n".join([_BEGIN, *lines, _END, ""])


def _binary(signature: str) -> bytes:
    return base64.b64decode(signature.strip().removeprefix(_BEGIN).removesuffix(_END))


def _is_well_formed(signature: str) -> bool:
    """ssh-keygen also accepts other white space and an earlier version, and so would miss a change to those bytes."""
    try:
        binary = _binary(signature)
    except ValueError:
        return False
    return binary.startswith(_PREAMBLE) and _armoured(binary) == signature


def one_line(text: str) -> str:
    """Someone's text with nothing that could start a line of its own, or that a terminal would obey."""
    return "".join(character if character.isprintable() else "\ufffd" for character in " ".join(text.split()))


@dataclass(frozen=True)
class _Answer:
    succeeded: bool
    output: str
    complaints: str


@contextmanager
def _folder_with(files: dict[str, bytes]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        yield Path(folder)


def _ask(action: str, *options: str, signature: str, signers: str = "", message: bytes = b"") -> _Answer:
    """Put a question about a signature to ssh-keygen. The options may name `_SIGNERS`, which holds `signers`."""
    # A signer's name must reach ssh-keygen in UTF-8, as its file has it, whatever the locale.
    command: list[str | bytes] = [_program(), "-Y", action, "-s", _SIGNATURE, *(option.encode() for option in options)]
    with _folder_with({_SIGNATURE: signature.encode(), _SIGNERS: signers.encode()}) as folder:
        done = subprocess.run(command, input=message, capture_output=True, cwd=folder, check=False)
    return _Answer(done.returncode == 0, done.stdout.decode(errors="replace"), done.stderr.decode(errors="replace"))


def key_that_signed(message: bytes, signature: str, namespace: str) -> str | None:
    """The fingerprint of the key that made a signature, whoever holds it. None if it does not sign this message."""
    if not _is_well_formed(signature):
        return None
    answer = _ask("check-novalidate", "-n", namespace, signature=signature, message=message)
    return answer.output.split()[-1] if answer.succeeded else None


@dataclass(frozen=True)
class SigningKey:
    path: Path
    """A private key, or the public key of one that an agent holds."""
    announce: Callable[[Path], None] | None = None
    """Called before each signing, at which a person may have to type a passphrase or touch the key."""

    @classmethod
    def at(cls, path: Path, announce: Callable[[Path], None] | None = None) -> "SigningKey":
        """Refuse at once what can be refused before there is anything to sign."""
        _program()
        path = path.expanduser().absolute()
        if not path.is_file():
            raise BadInput(f"There is no key file {path}. --sign takes an SSH key, such as ~/.ssh/id_ed25519.")
        return cls(path, announce)

    def sign(self, message: bytes, namespace: str) -> str:
        if self.announce:
            self.announce(self.path)
        # Given a pipe, ssh-keygen would wait for a passphrase that nobody is going to write to it.
        keyboard = None if os.isatty(0) else subprocess.DEVNULL
        with _folder_with({"message": message}) as folder:
            command = [_program(), "-Y", "sign", "-n", namespace, "-f", str(self.path), str(folder / "message")]
            done = subprocess.run(command, stdin=keyboard, capture_output=True, check=False)
            if done.returncode:
                raise BadInput(self._why_not_signed(done.stderr.decode(errors="replace")))
            signature = _armoured(_binary((folder / "message.sig").read_text()))
        if not key_that_signed(message, signature, namespace):
            raise Problem(f"The signature that {self.path} gave does not verify.")
        return signature

    def _why_not_signed(self, complaints: str) -> str:
        if "passphrase" in complaints.replace(str(self.path), ""):
            return (
                f"{self.path} has a passphrase, and it was wrong or there is no terminal to ask for it on. "
                "Run the command in a terminal, or first give the key to your SSH agent with ssh-add."
            )
        if "too open" in complaints:
            return f"Other users may read {self.path}, so ssh-keygen will not sign with it. Give it chmod 600."
        return (
            f"ssh-keygen could not sign with {self.path}. --sign takes a private SSH key, or the public key of one "
            f"that your SSH agent holds. ssh-keygen said: {one_line(complaints)}"
        )


def _text_of(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_SIGNERS_FILE + 1)
    except OSError as error:
        raise BadInput(f"The file of allowed signers, {path}, cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise BadInput(f"The file of allowed signers, {path}, is not UTF-8 text. Save it as UTF-8.") from error
    if len(text) > _LARGEST_SIGNERS_FILE:
        raise BadInput(f"{path} is larger than 1 MiB, so it is not a file of allowed signers.")
    return text


def _remarks_on_lines(answer: _Answer) -> list[str]:
    """What ssh-keygen said of single lines in the file of allowed signers."""
    remarks = re.findall(rf"^{_SIGNERS}:(\d+): (.*)", answer.complaints, re.MULTILINE)
    return [f"line {number}: {one_line(remark)}" for number, remark in remarks]


class NotAllowed(Exception):
    """The file of allowed signers does not accept a key. The message completes "Its key is ..."."""


@dataclass(frozen=True)
class AllowedSigners:
    """Names and their public keys, in the format of git's `gpg.ssh.allowedSignersFile`."""

    name: str
    text: str

    @classmethod
    def read(cls, path: Path) -> "AllowedSigners":
        # ssh-keygen complains of an empty line, so each becomes a comment. The lines keep their numbers.
        lines = [line.strip() or "#" for line in _text_of(path.expanduser()).split("\n")]
        if all(line.startswith("#") for line in lines):
            raise BadInput(f"{path} lists no signer. {_HOW_TO_LIST}")
        signers = cls(path.name, "\n".join(lines))
        # ssh-keygen stops reading at the first line that matches. A search for nobody's key makes it read them all.
        if malformed := _remarks_on_lines(signers._search(_armoured(_PREAMBLE + _NOBODYS_KEY))):
            raise BadInput(f"{path} is not a valid file of allowed signers ({malformed[0]}). {_HOW_TO_LIST}")
        return signers

    def _search(self, signature: str) -> _Answer:
        return _ask("find-principals", "-f", _SIGNERS, signature=signature, signers=self.text)

    def signer_of(self, message: bytes, signature: str, namespace: str) -> str:
        """The name under which this file lets a signature's key sign in this namespace."""
        search = self._search(signature)
        remarks = _remarks_on_lines(search)
        for name in search.output.splitlines():
            options = ("-f", _SIGNERS, "-I", name, "-n", namespace)
            answer = _ask("verify", *options, signature=signature, signers=self.text, message=message)
            if answer.succeeded:
                return name
            remarks += _remarks_on_lines(answer)
        raise NotAllowed(f"not allowed by {self.name} ({remarks[0]})" if remarks else f"not in {self.name}")
