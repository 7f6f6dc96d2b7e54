"""Keep a server on the result that is approved."""

import logging
import time
from typing import Protocol

from trimtab.serve.deployment import Deployment

_LOG = logging.getLogger(__name__)
SECONDS_BETWEEN_TRIES = 10.0
"""How often an approval that could not be served is tried again, since its monitor may have been tested meanwhile."""


class DeploymentSource(Protocol):
    def approvals(self) -> object:
        """A quick look at the approvals that are followed. It changes when there is another deployment to load."""

    def load(self) -> Deployment: ...


class Followed:
    """The deployment that new requests get. One that cannot be loaded or may not be served leaves the last in place."""

    def __init__(self, source: DeploymentSource) -> None:
        self._source = source
        self._approvals = source.approvals()
        self._next_try = 0.0
        self.current = source.load()
        self.problem: str | None = None
        """Why the latest approval is not served, if it is not."""

    def refresh(self) -> None:
        try:
            approvals = self._source.approvals()
            tries_again = self.problem is not None and time.monotonic() >= self._next_try
            if approvals != self._approvals or tries_again:
                self._approvals, self._next_try = approvals, time.monotonic() + SECONDS_BETWEEN_TRIES
                self.current, self.problem = self._source.load(), None
                _LOG.info("Now serving %s.", self.current.version)
        except Exception as error:  # Whatever goes wrong, the server must go on with what it has.
            if str(error) != self.problem:
                _LOG.warning("Still serving %s. %s", self.current.version, error)
            self.problem = str(error)
