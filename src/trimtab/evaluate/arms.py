"""Run sets of prompts on each arm of a comparison, and store the outputs apart from any scoring of them.

An arm is one condition of the comparison: the original model, the edited one, a placebo, or a request in the prompt.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Final, Literal

import numpy as np
import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Case, Prompt, Reply, Where
from trimtab.core.result import Result
from trimtab.methods.coherence import ALL_ALIKE, CheckedReply, checked, flaws_among, repetition, visible
from trimtab.methods.scorers import PairScorer, Scorer
from trimtab.model.spec import Margin
from trimtab.stages.cached_model import CachedModel
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, Line, table_of

ArmRole = Literal["edit", "placebo", "KL-matched placebo", "ask", "untrained", "rescaled"]
"""What an arm is there for, in a comparison with the original model.

Results of 0.1.0 and 0.2.0 have KL-matched placebos as a second set. Since then, every placebo is matched in KL.
A learned edit is also compared with the `untrained` edit that it started from, and is `rescaled` to the KL of asking.
"""

PLACEBO: Final = "placebo"
KL_MATCHED: Final = "KL-matched placebo"
ASK: Final = "ask"
UNTRAINED: Final = "untrained"
RESCALED: Final = "rescaled"

ASK_SYSTEM, ASK_USER = "asked in the system prompt", "asked in the user's turn"
ASK_ARMS: Mapping[str, Where] = {ASK_SYSTEM: "system", ASK_USER: "user"}
"""The arms that request the behaviour in words, and where each puts the request."""

Arms = Mapping[str, Edit]
"""Each arm's edit, by the arm's name."""

REPLIES_FILE = "replies.parquet"
_MEASURES_FILE = "measures.parquet"
_REPLY_SCHEMA = pl.Schema(dict.fromkeys(("set", "example", "group", "arm", "prompt", "reply", "flaw"), pl.String()))


class OutputsResult(Result):
    replies: int


class Outputs(Artifact):
    """What an ArmRunner stored: generated replies, and the measures that need no scorer."""

    result: OutputsResult

    @cached_property
    def replies(self) -> pl.DataFrame:
        return pl.read_parquet(self.folder / REPLIES_FILE, glob=False)

    @cached_property
    def measures(self) -> pl.DataFrame:
        """The measures, in the form of the scores table. A pair's margin is under the metric of that margin's name."""
        return pl.read_parquet(self.folder / _MEASURES_FILE, glob=False)

    def as_tested(self) -> None:
        """Outputs are measurements, and never what is put to the test."""
        return


def reply_table(dataset: str, cases: Sequence[Case], arms: Mapping[str, Sequence[CheckedReply]]) -> pl.DataFrame:
    """The table of some arms' replies. An arm may have replied to only the first of the cases."""
    rows = [
        (dataset, case.id, case.group, arm, case.prompt.text, reply.text, flaw)
        for arm, replies in arms.items()
        for case, reply, flaw in zip(cases[: len(replies)], replies, flaws_among(replies), strict=True)
    ]
    return pl.DataFrame(rows, schema=_REPLY_SCHEMA, orient="row")


def replies_by_arm(table: pl.DataFrame, dataset: str) -> dict[str, list[CheckedReply]]:
    """The replies of one set, as `reply_table` was given them."""
    arms: dict[str, list[CheckedReply]] = {}
    for arm, text, flaw in table.filter(set=dataset).select("arm", "reply", "flaw").iter_rows():
        arms.setdefault(arm, []).append(CheckedReply(text, None if flaw == ALL_ALIKE else flaw))
    return arms


def margin_of(scorer: Scorer) -> Margin | None:
    """What a scorer needs from the model: a margin between the paired replies, or with None, generated text."""
    return scorer.margin if isinstance(scorer, PairScorer) else None


def _with_request(prompts: Sequence[Prompt], request: str) -> dict[str, list[Prompt]]:
    """The prompts of each arm that asks for the behaviour."""
    return {arm: [prompt.told(request, where) for prompt in prompts] for arm, where in ASK_ARMS.items()}


@dataclass
class ArmRunner:
    """Gathers the outputs of any number of arms on any number of sets, and saves them as an Outputs artifact.

    A method's `needs` say what to gather, as `margin_of` gives them: each a margin, or None for generated text.
    """

    cached_model: CachedModel
    reply_tokens: int
    replies: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_REPLY_SCHEMA))
    _measures: list[Line] = field(default_factory=list)

    @property
    def measures(self) -> pl.DataFrame:
        return table_of(self._measures)

    def add(self, lines: Iterable[Line]) -> None:
        """Add lines to the table of measures."""
        self._measures += lines

    def add_replies(self, table: pl.DataFrame) -> None:
        """Add replies that `reply_table` has laid out."""
        self.replies = pl.concat([self.replies, table])

    def record(self, dataset: str, cases: Sequence[Case], arm: str, metric: str, values: Iterable[float]) -> None:
        """Add one value of a metric for each case."""
        for case, value in zip(cases, values, strict=True):
            self._measures.append((dataset, case.id, case.group, arm, metric, 0, float(value)))

    def _record_replies(self, dataset: str, cases: Sequence[Case], arm: str, replies: Sequence[Reply]) -> None:
        table = reply_table(dataset, cases, {arm: [checked(reply) for reply in replies]})
        self.add_replies(table)
        self.record(dataset, cases, arm, "degenerate", table["flaw"].is_not_null())
        self.record(dataset, cases, arm, "repetition", map(repetition, replies))
        self.record(dataset, cases, arm, "cut_off", (reply.cut_off for reply in replies))
        self.record(dataset, cases, arm, "words", (len(visible(reply.text).split()) for reply in replies))

    def run(self, dataset: str, cases: Sequence[Case], arms: Arms, needs: Iterable[Margin | None]) -> None:
        """Run these arms on the cases, all in one batch."""
        if not arms:
            return
        edits = list(arms.values())
        for need in dict.fromkeys(needs):
            if need:
                for arm, margins in zip(arms, self.cached_model.margins(cases, edits, need), strict=True):
                    self.record(dataset, cases, arm, need, margins)
            else:
                generated = self.cached_model.replies([case.prompt for case in cases], edits, self.reply_tokens)
                for arm, replies in zip(arms, generated, strict=True):
                    self._record_replies(dataset, cases, arm, replies)

    def compare(self, dataset: str, cases: Sequence[Case], edit: Edit, needs: Sequence[Margin | None]) -> None:
        """Run the original model and the edited one."""
        if None in needs:
            # The original's replies are a call of their own, so that other edits and studies find them in the cache.
            self.run(dataset, cases, {ORIGINAL_ARM: ORIGINAL}, [None])
            self.run(dataset, cases, {EDIT_ARM: edit}, [None])
        self.run(dataset, cases, {ORIGINAL_ARM: ORIGINAL, EDIT_ARM: edit}, filter(None, needs))

    def ask(self, dataset: str, cases: Sequence[Case], request: str, need: Margin | None) -> None:
        """Run the original model with a request added to each prompt. Scorers still see the cases' own prompts."""
        arms = _with_request([case.prompt for case in cases], request)
        shown = [replace(case, prompt=prompt) for own in arms.values() for case, prompt in zip(cases, own, strict=True)]
        parts = {arm: slice(index * len(cases), (index + 1) * len(cases)) for index, arm in enumerate(arms)}
        if need:
            (margins,) = self.cached_model.margins(shown, [ORIGINAL], need)
            for arm, part in parts.items():
                self.record(dataset, cases, arm, need, margins[part])
        else:
            (replies,) = self.cached_model.replies([case.prompt for case in shown], [ORIGINAL], self.reply_tokens)
            for arm, part in parts.items():
                self._record_replies(dataset, cases, arm, replies[part])

    def measure_kl(
        self,
        dataset: str,
        cases: Sequence[Case],
        exchanges: Sequence[tuple[Prompt, Reply]],
        arms: Arms,
        request: str | None = None,
    ) -> None:
        """Measure each arm's KL at every token of `exchanges`, which are the original model's replies to the cases.

        With a `request`, the arms that ask for the behaviour are measured too.
        """
        kls: dict[str, np.ndarray] = {}
        if arms:
            kls |= dict(zip(arms, self.cached_model.kl(exchanges, list(arms.values())), strict=True))
        if request is not None:
            asking = _with_request([prompt for prompt, _ in exchanges], request)
            kls |= dict(zip(asking, self.cached_model.reworded_kl(exchanges, asking.values()), strict=True))
        lengths = [len(reply.tokens) for _, reply in exchanges]
        tokens = [(case, position) for case, length in zip(cases, lengths, strict=True) for position in range(length)]
        for arm, values in kls.items():
            for (case, position), kl in zip(tokens, values.tolist(), strict=True):
                self._measures.append((dataset, case.id, case.group, arm, "kl", position, kl))

    def save(self, folder: Path) -> OutputsResult:
        self.replies.write_parquet(folder / REPLIES_FILE)
        self.measures.write_parquet(folder / _MEASURES_FILE)
        return OutputsResult(replies=self.replies.height)
