"""The end of a bundle's zip file, which vouches for every byte before it.

A zip's own checksums leave parts of its headers out. So the zip's comment, which is its last bytes, holds a seal: the
SHA-256 of all before it. In a signed bundle, the comment starts with an SSH signature:

    the archive | the comment's length, in 2 bytes | the signature, if any | the seal, in 64 bytes

The signed message is the SHA-256 of the archive, in hexadecimal.
"""

import hashlib
import os
from pathlib import Path

from trimtab.audit.signatures import SignatureCheck, check_signature
from trimtab.audit.ssh import AllowedSigners, SigningKey

NAMESPACE = "trimtab-bundle"

_LENGTH_BYTES, _SEAL_BYTES = 2, 64


def _hashed(path: Path, without_last: int) -> tuple["hashlib._Hash", bytes]:
    """The SHA-256 of a file but for its last bytes, and those bytes."""
    sha, left = hashlib.sha256(), path.stat().st_size - without_last
    with path.open("rb") as file:
        while left > 0 and (part := file.read(min(left, 2**22))):
            sha.update(part)
            left -= len(part)
        return sha, file.read()


def _ending(archive: "hashlib._Hash", signature: bytes) -> bytes:
    """All that follows an archive which has this hash."""
    before_the_seal = (len(signature) + _SEAL_BYTES).to_bytes(_LENGTH_BYTES, "little") + signature
    seal = archive.copy()
    seal.update(before_the_seal)
    return before_the_seal + seal.hexdigest().encode()


def seal(path: Path, key: SigningKey | None) -> SignatureCheck:
    """Give a zip file that has no comment its seal, and with a key its signature."""
    archive, _ = _hashed(path, _LENGTH_BYTES)
    message = archive.hexdigest().encode()
    signature = key.sign(message, NAMESPACE) if key else ""
    with path.open("r+b") as file:
        file.seek(-_LENGTH_BYTES, os.SEEK_END)
        file.write(_ending(archive, signature.encode()))
    return check_signature(path.name, message, signature or None, NAMESPACE, signers=None)


def check_seal(path: Path, comment: bytes, signers: AllowedSigners | None) -> tuple[list[str], SignatureCheck]:
    """The faults in a bundle's seal and signature, and what was found of the signature. `comment` is the zip's."""
    signature = comment[:-_SEAL_BYTES]
    archive, ending = _hashed(path, _LENGTH_BYTES + len(signature) + _SEAL_BYTES)
    faults = [] if ending == _ending(archive, signature) else [f"{path.name} does not match its seal."]
    message = archive.hexdigest().encode()
    check = check_signature(path.name, message, signature.decode(errors="replace") or None, NAMESPACE, signers)
    return [*faults, *check.faults], check
