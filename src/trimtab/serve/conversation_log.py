"""A log of conversations, with one JSON object on each line. `trimtab scan` and studies read it as they do any log."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.core.files import FORMAT
from trimtab.data.messages import read_messages
from trimtab.serve.call import Call

_ONLY_FOR_ITS_OWNER = 0o600


class ConversationLog:
    """The file is opened anew for each line, so it can be moved away at any time to begin a new one."""

    def __init__(self, path: Path) -> None:
        self._path = path.expanduser().absolute()
        if self._path.suffix != ".jsonl":
            raise BadInput(f"The log is written as JSON lines, so give `--log` a name that ends in .jsonl, not {path}.")
        try:
            self._append(b"")
        except OSError as error:
            raise BadInput(f"The log {path} cannot be written: {error.strerror}.") from None

    def _append(self, line: bytes) -> None:
        """A line that cannot be written whole is taken back, since half of one would spoil the next."""
        descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, _ONLY_FOR_ITS_OWNER)
        try:
            written = os.write(descriptor, line)
            if written < len(line):
                os.ftruncate(descriptor, os.fstat(descriptor).st_size - written)
                raise OSError(f"Only {written} of {len(line)} bytes could be written.")
        finally:
            os.close(descriptor)

    def add(self, call: Call, outcome: str) -> None:
        """A reply of only white space is left out, since a nightly run refuses a file that has an empty text."""
        monitor = call.deployment.monitor
        has_reply = call.message and read_messages([call.message])[0].text.strip()
        record = {
            "format": FORMAT,
            "id": call.id,
            "time": datetime.fromtimestamp(call.created, UTC).isoformat(),
            "served": call.deployment.version,
            "monitor": monitor.name if monitor else None,
            "outcome": outcome,
            "monitor_score": call.reading.score if call.reading else None,
            "alarm": call.reading.alarm if call.reading else None,
            "messages": [*call.body["messages"], *([call.message] if has_reply else [])],
        }
        self._append(json.dumps(record).encode() + b"\n")
