"""Approvals, which stand both in the ledger and in MLflow.

The ledger decides what is approved, and MLflow's alias and tags follow it. A promotion takes effect with its one entry
in the ledger, which is written last. Before it changes MLflow, it notes how to undo those changes. So whatever stops a
promotion, even a kill, the earlier approval stands and MLflow can be put back.
"""

from contextlib import suppress
from dataclasses import dataclass

from trimtab.audit.approval import Approval
from trimtab.audit.history import History
from trimtab.audit.ssh import SigningKey
from trimtab.core.errors import BadInput, Damaged, Problem
from trimtab.core.files import Record
from trimtab.core.store import now
from trimtab.core.system_errors import explained
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.resources.registry import APPROVED, ModelRegistry, parts_of


def _tags_of(approval: Approval, report: Report) -> dict[str, str]:
    """The tags that the approved version gets in MLflow."""
    values = {"by": approval.by, "why": approval.why, "at": approval.time, "report": report.key}
    watched = report.first_watched
    if watched and watched.strength is not None and approval.direction in report.directions:
        values |= {"strength": str(watched.strength), "edit": watched.identity}
    return {f"{APPROVED}_{name}": value for name, value in values.items()}


@dataclass(frozen=True)
class Approvals:
    home: Home
    registry: ModelRegistry
    study: str

    @property
    def _history(self) -> History:
        return self.home.history(self.study)

    @property
    def _undo_entry(self) -> str:
        return f"promoting/{self.study}"

    def _unfinished(self) -> Record | None:
        """How to undo a promotion that changed MLflow and never reached the ledger."""
        undo = self.home.ledger.get(self._undo_entry)
        return undo if undo and undo["promotions"] == len(self._history.promotions()) else None

    def approve(self, report: Report, uri: str, by: str, why: str, key: SigningKey | None = None) -> Approval:
        """Approve a report's direction, signed if there is a key. After a Problem, nothing has been approved."""
        with explained(self.home.root), self.home.exclusive("promotion"):
            # The latest time decides what is approved, so the time is taken, and signed, while the lock is held.
            approval = Approval(time=now(), study=self.study, artifact=report.reference, direction=uri, by=by, why=why)
            if key:
                approval = approval.signed(report.record, key)
            tags = _tags_of(approval, report)
            self._undo()
            held = self.registry.tags_of(uri)
            undo = {"direction": uri, "tags": {name: held.get(name) for name in tags}}
            self.home.ledger.set(self._undo_entry, undo | {"promotions": len(self._history.promotions())})
            try:
                self.registry.tag(uri, **tags)
                self.registry.point(self.study, APPROVED, uri)
                self._history.add_promotion(approval.to_json())
            finally:
                with suppress(Problem, OSError):  # The entry stays, and the next night or promotion tries again.
                    self._undo()
        return approval

    def settle(self) -> None:
        """Put MLflow back in step with the ledger, if a promotion was cut short."""
        if self.home.ledger.get(self._undo_entry):
            with self.home.exclusive("promotion"):
                self._undo()

    def _undo(self) -> None:
        if undo := self._unfinished():
            approved = self._history.approved
            self.registry.point(self.study, APPROVED, approved["direction"] if approved else None)
            self.registry.tag(undo["direction"], **undo["tags"])
        self.home.ledger.remove(self._undo_entry)

    def approved(self) -> Record:
        """The ledger's entry for the approved result, after checking that nobody has moved the alias by hand."""
        alias, entry = f"models:/{self.study}@{APPROVED}", self._history.approved
        if self._unfinished():
            if entry is None:
                raise BadInput(
                    f"{self.study} has no approved result. Its promotion was cut short, so promote it again."
                )
            return entry
        uri = self.registry.resolved(alias)
        if not (entry and entry["direction"] == uri):
            raise Damaged(f"{uri} has the alias {APPROVED}, but it is not what `trimtab promote` last approved.")
        return entry


def version_of(home: Home, target: str) -> str:
    """`models:/STUDY/VERSION`, from that or from `models:/STUDY@ALIAS`."""
    registry = ModelRegistry(home)
    if target.endswith(f"@{APPROVED}"):
        study = parts_of(target.removesuffix(f"@{APPROVED}"))[0]
        return Approvals(home, registry, study).approved()["direction"]
    return registry.resolved(target)
