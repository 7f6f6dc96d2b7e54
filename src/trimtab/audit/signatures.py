"""What an audit finds out about a signature, and when that fails the audit."""

from dataclasses import dataclass
from typing import Literal

from trimtab.audit.ssh import AllowedSigners, NotAllowed, key_that_signed
from trimtab.core.files import Record

State = Literal["unsigned", "invalid", "signer_not_checked", "signer_not_allowed", "signer_allowed"]


@dataclass(frozen=True)
class SignatureCheck:
    state: State
    key: str | None = None
    """The fingerprint of the key, if the signature is valid."""
    signer: str | None = None
    """The key's name in the file of allowed signers."""
    faults: tuple[str, ...] = ()

    def to_json(self) -> Record:
        return {"state": self.state, "key": self.key, "signer": self.signer}


def check_signature(
    what: str, message: bytes, signature: str | None, namespace: str, signers: AllowedSigners | None
) -> SignatureCheck:
    """`what` names the signed thing at the start of a sentence. An invalid signature is always a fault."""
    if signature is None:
        faults = (f"{what} is not signed, and --signers requires a signature.",) if signers else ()
        return SignatureCheck("unsigned", faults=faults)
    key = key_that_signed(message, signature, namespace)
    if key is None:
        fault = f"{what} does not match its signature. It has been changed since it was signed."
        return SignatureCheck("invalid", faults=(fault,))
    if signers is None:
        return SignatureCheck("signer_not_checked", key)
    try:
        return SignatureCheck("signer_allowed", key, signers.signer_of(message, signature, namespace))
    except NotAllowed as refusal:
        fault = f"{what} was signed with the key {key}, which is {refusal}."
        return SignatureCheck("signer_not_allowed", key, faults=(fault,))
