"""Keep a server on the result that is approved."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from trimtab.serve.deployment import Deployment

_LOG = logging.getLogger(__name__)


@dataclass
class Followed:
    """The deployment that new requests get. One that cannot be loaded or may not be served leaves the last in place."""

    current: Deployment
    approvals: Callable[[], object] = lambda: None
    """A quick look at the approvals and tests that the deployment rests on. When it changes, `load` is called."""
    load: Callable[[], Deployment] | None = None
    seen: object = None
    problem: str | None = None
    """Why the latest approval is not served, if it is not."""

    def refresh(self) -> None:
        if self.load is None:
            return
        try:
            approvals = self.approvals()
            if approvals == self.seen:
                return
            self.seen = approvals
            before, self.current, self.problem = self.current, self.load(), None
            if before is not self.current:
                _LOG.info("Now serving %s.", self.current.version)
        except Exception as error:  # Whatever goes wrong, the server must go on with what it has.
            if str(error) != self.problem:
                _LOG.warning("Still serving %s. %s", self.current.version, error)
            self.problem = str(error)
