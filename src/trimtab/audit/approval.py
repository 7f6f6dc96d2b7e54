"""An approval as the ledger and bundles hold it, and the statement that its signature covers."""

from trimtab.audit.lineage import Lineage
from trimtab.audit.signatures import SignatureCheck, check_signature
from trimtab.audit.ssh import AllowedSigners, SigningKey
from trimtab.core.artifact import Reference
from trimtab.core.files import Record
from trimtab.core.hashing import canonical
from trimtab.core.result import Result

NAMESPACE = "trimtab-approval"


class Approval(Result):
    time: str
    study: str
    artifact: Reference
    """The report that was approved."""
    direction: str
    """The MLflow URI of the direction or adapter that was approved."""
    by: str
    why: str
    signature: str | None = None

    def statement(self, report: Record) -> bytes:
        """What is signed. `report` is the record of the approved report, which has the hashes of all that it rests on.

        A stored signature is checked against these very bytes, so they must stay the same in every release.
        """
        statement = {
            "format": 1,
            "study": self.study,
            "direction": self.direction,
            "report": self.artifact.place,
            "files": report["files"],
            "inputs": {name: one["content"] for name, one in report["inputs"].items()},
            "by": self.by,
            "why": self.why,
            "time": self.time,
        }
        return canonical(statement).encode()

    def signed(self, report: Record, key: SigningKey) -> "Approval":
        return self.model_copy(update={"signature": key.sign(self.statement(report), NAMESPACE)})

    def check(self, report: Record, signers: AllowedSigners | None = None) -> SignatureCheck:
        return check_signature("The approval", self.statement(report), self.signature, NAMESPACE, signers)


def audit_approval(
    approval: Approval, study: str, lineage: Lineage, latest: Reference | None, signers: AllowedSigners | None
) -> Record:
    """Check an approval against the lineage of a study's results, and add any fault to that lineage.

    `latest` is the latest report among those results, which may not be the one that was approved.
    """
    report = lineage.records.get(approval.artifact)
    if report is None or approval.study != study or approval.artifact.place in lineage.withheld:
        check = SignatureCheck("invalid", faults=(f"The approval is of none of the results of {study} that are here.",))
    else:
        check = approval.check(report, signers)
    lineage.faults += check.faults
    return approval.to_json() | {"is_of_the_latest_result": approval.artifact == latest, "signature": check.to_json()}
