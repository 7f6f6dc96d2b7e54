"""How a step fails when the cause is known, so that Dagster's UI opens the run on that cause."""

import dagster as dg
from dagster._core.errors import DagsterUserCodeProcessError
from dagster._utils.error import SerializableErrorInfo

from trimtab.assets import metadata
from trimtab.core.errors import Problem
from trimtab.display.control_characters import inert


class ExplainedFailure(DagsterUserCodeProcessError, dg.Failure):
    """A failure that is shown as its cause alone, in plain text.

    Dagster shows an ordinary Failure with its class and a stack trace. The first base class is Dagster's own way to
    hand on an error that has already been described, and so lets this one be described without them.
    """

    def __init__(self, problem: Problem, lead: str = "") -> None:
        """`lead` is a sentence to put before the problem's own message."""
        message = inert(f"{lead} {problem}".strip())
        super().__init__(
            message,
            metadata.problem(str(problem), problem.exit_code),
            allow_retries=False,
            user_code_process_error_infos=[SerializableErrorInfo(f"{message}\n", [], type(problem).__name__)],
        )
