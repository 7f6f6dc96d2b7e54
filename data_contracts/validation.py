"""What a contract's check found: the artifact that every contract stage gives."""

from collections.abc import Sequence

from trimtab.core.artifact import Artifact
from trimtab.core.result import Result


class Finding(Result):
    """The outcome of one expectation. A failure's message names the rows and the remedy."""

    rule: str
    expectation: str
    passed: bool
    message: str | None


class Findings(Result):
    findings: list[Finding]


class Validation(Artifact):
    """A contract's findings. Its folder also holds each suite and its result, in Great Expectations' own JSON."""

    result: Findings

    @property
    def failures(self) -> list[str]:
        return [finding.message or finding.rule for finding in self.result.findings if not finding.passed]


def broken(asset: str, failures: Sequence[str]) -> str:
    """The error message for an asset whose contract has these failures."""
    return f"{asset} breaks its contract:" + "".join(f"\n  {failure}" for failure in failures)
