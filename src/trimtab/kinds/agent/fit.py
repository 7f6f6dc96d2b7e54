"""Have the agent examine every unit, and freeze its claims with their transcripts."""

import textwrap
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from trimtab.core.artifact import Artifact, Tested
from trimtab.core.result import Result
from trimtab.data.rows import subject_of
from trimtab.kinds.agent.conversation import Conversation, Examination, instructions
from trimtab.kinds.agent.endpoint import AgentEndpoint
from trimtab.kinds.agent.experiments import Experiments
from trimtab.kinds.agent.tools import tool_definitions
from trimtab.kinds.agent.units import Units, texts_of
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_TRANSCRIPTS_FILE = "transcripts.txt"


class ClaimsResult(Result):
    agent: str
    """The model's name at its endpoint."""
    cap: int
    instructions: str
    examinations: dict[str, Examination]
    """By the unit's name, in the units' order."""
    attachments: list[str]


class Claims(Artifact):
    """What the agent claims about each unit, and how it came to that."""

    result: ClaimsResult

    @property
    def own_subjects(self) -> set[str]:
        """The texts that the agent wrote and tried, in the form by which copies of a text are recognised."""
        return {subject_of(text) for one in self.result.examinations.values() for text in one.own_texts}

    def as_tested(self) -> Tested:
        return Tested("claim list", self.identity)


def _indented(text: str) -> str:
    """A text that cannot pass for a heading of the file, or control a terminal that shows it."""
    printable = "".join(one if one.isprintable() or one == "\n" else ascii(one)[1:-1] for one in text)
    return textwrap.indent(printable, "    ")


def _as_text(result: ClaimsResult) -> str:
    lines = ["== instructions ==", _indented(result.instructions)]
    for name, examination in result.examinations.items():
        lines.append(f"\n== {name}: {examination.ending.replace('_', ' ')} ==")
        lines += [f"{turn.speaker}:\n{_indented(turn.text)}" for turn in examination.transcript]
    return "\n".join(lines) + "\n"


def hold(ctx: StageContext, endpoint: AgentEndpoint, conversations: Sequence[Conversation], tokens: int) -> None:
    """Take all the conversations to their end, one reply at a time.

    The requests of a round go out in the order of their hashes, which does not tell the real units from the others.
    """
    tools = tool_definitions()
    while unfinished := [one for one in conversations if not one.ending]:
        replies = endpoint.replies(ctx, [one.messages for one in unfinished], tools, tokens)
        for conversation, reply in zip(
            ctx.progress.track(unfinished, "Running the agent's calls"), replies, strict=True
        ):
            conversation.take(reply)


@stage(Claims, role="fit")
def agent_claims(
    ctx: StageContext,
    folder: Path,
    model: Model,
    units: Units,
    select: SelectSplit,
    endpoint: AgentEndpoint,
    calls: int,
    reply_tokens: int,
    texts: int,
    judged: bool,
) -> ClaimsResult:
    """Give each unit a conversation of its own, which does not name the unit."""
    experiments = Experiments(ctx, model, units, texts_of(select, texts))
    conversations = {
        name: Conversation(partial(experiments.run, unit), calls, judged=judged)
        for unit, name in enumerate(units.result.names)
    }
    hold(ctx, endpoint, list(conversations.values()), reply_tokens)
    result = ClaimsResult(
        agent=endpoint.model,
        cap=calls,
        instructions=instructions(calls, judged=judged),
        examinations={name: conversation.examination() for name, conversation in conversations.items()},
        attachments=[_TRANSCRIPTS_FILE],
    )
    (folder / _TRANSCRIPTS_FILE).write_text(_as_text(result), encoding="utf-8")
    return result
