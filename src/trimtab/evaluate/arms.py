"""Put sets of prompts to the arms of a comparison, and keep the outputs apart from any scoring of them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Case, Prompt, Reply, Where
from trimtab.core.files import Record
from trimtab.methods.coherence import flaws, repetition
from trimtab.methods.scorers import PairScorer, Scorer
from trimtab.model.spec import Margin
from trimtab.stages.cached_model import CachedModel
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM, Line, table_of

ASK_SYSTEM, ASK_USER = "asked in the system prompt", "asked in the user's turn"

Arms = Mapping[str, Edit]

_REPLY_SCHEMA = pl.Schema(dict.fromkeys(("set", "example", "group", "arm", "prompt", "reply", "flaw"), pl.String()))


class Outputs(Artifact):
    @cached_property
    def replies(self) -> pl.DataFrame:
        return pl.read_parquet(self.folder / "replies.parquet", glob=False)

    @cached_property
    def measures(self) -> pl.DataFrame:
        """In the form of the scores table. A pair's margin is under the metric of that margin's name."""
        return pl.read_parquet(self.folder / "measures.parquet", glob=False)


def margin_of(scorer: Scorer) -> Margin | None:
    """What a scorer needs from the model: a margin of the paired replies, or with None, generated text."""
    return scorer.margin if isinstance(scorer, PairScorer) else None


def asked(prompts: Sequence[Prompt], ask: str | None) -> dict[str, list[Prompt]]:
    """The arms that request the behaviour in words."""
    if ask is None:
        return {}
    places: dict[str, Where] = {ASK_SYSTEM: "system", ASK_USER: "user"}
    return {arm: [prompt.told(ask, where) for prompt in prompts] for arm, where in places.items()}


@dataclass
class ArmRunner:
    cached_model: CachedModel
    reply_tokens: int
    _replies: list[tuple[str | None, ...]] = field(default_factory=list)
    _measures: list[Line] = field(default_factory=list)

    def note(self, dataset: str, cases: Sequence[Case], arm: str, metric: str, values: Iterable[float]) -> None:
        self.add((dataset, c.id, c.group, arm, metric, 0, float(v)) for c, v in zip(cases, values, strict=True))

    def add(self, lines: Iterable[Line]) -> None:
        self._measures += lines

    def _keep(self, dataset: str, cases: Sequence[Case], arm: str, replies: Sequence[Reply]) -> None:
        flawed = flaws(replies)
        self.note(dataset, cases, arm, "degenerate", (flaw is not None for flaw in flawed))
        self.note(dataset, cases, arm, "repetition", map(repetition, replies))
        for case, reply, flaw in zip(cases, replies, flawed, strict=True):
            self._replies.append((dataset, case.id, case.group, arm, case.prompt.text, reply.text, flaw))

    def examine(self, dataset: str, cases: Sequence[Case], arms: Arms, needs: Iterable[Margin | None]) -> None:
        for need in dict.fromkeys(needs) if arms else ():
            if need:
                for arm, margins in zip(arms, self.cached_model.margins(cases, list(arms.values()), need), strict=True):
                    self.note(dataset, cases, arm, need, margins)
            else:
                generated = self.cached_model.replies(
                    [case.prompt for case in cases], list(arms.values()), self.reply_tokens
                )
                for arm, replies in zip(arms, generated, strict=True):
                    self._keep(dataset, cases, arm, replies)

    def ask(self, dataset: str, cases: Sequence[Case], ask: str, need: Margin | None) -> None:
        """The original model is shown the request, in each place. Scorers still see the cases' own prompts."""
        arms = asked([case.prompt for case in cases], ask)
        shown = [replace(case, prompt=prompt) for own in arms.values() for case, prompt in zip(cases, own, strict=True)]
        for arm, at in zip(arms, range(0, len(shown), len(cases)), strict=True):
            own = slice(at, at + len(cases))  # The second arm finds the one call in the cache.
            if need:
                self.note(dataset, cases, arm, need, self.cached_model.margins(shown, [ORIGINAL], need)[0, own])
            else:
                (replies,) = self.cached_model.replies([case.prompt for case in shown], [ORIGINAL], self.reply_tokens)
                self._keep(dataset, cases, arm, replies[own])

    def damage(
        self,
        dataset: str,
        cases: Sequence[Case],
        own: Sequence[tuple[Prompt, Reply]],
        arms: Arms,
        ask: str | None = None,
    ) -> None:
        """KL at each token of the original model's `own` replies to neutral cases."""
        kls = dict(zip(arms, self.cached_model.kl(own, list(arms.values())), strict=True)) if arms else {}
        if shown := asked([prompt for prompt, _ in own], ask):
            kls |= dict(zip(shown, self.cached_model.reworded_kl(own, shown.values()), strict=True))
        tokens = [(case, at) for case, (_, reply) in zip(cases, own, strict=True) for at in range(len(reply.tokens))]
        for arm, values in kls.items():
            pairs = zip(tokens, values.tolist(), strict=True)
            self.add((dataset, case.id, case.group, arm, "kl", at, kl) for (case, at), kl in pairs)

    def compare(self, dataset: str, cases: Sequence[Case], edit: Edit, needs: Sequence[Margin | None]) -> None:
        """The original's replies are a call of their own, which other edits and studies find in the cache."""
        for arm in ({ORIGINAL_ARM: ORIGINAL}, {EDIT_ARM: edit}) if None in needs else ():
            self.examine(dataset, cases, arm, [None])
        self.examine(dataset, cases, {ORIGINAL_ARM: ORIGINAL, EDIT_ARM: edit}, filter(None, needs))

    def save(self, folder: Path) -> Record:
        pl.DataFrame(self._replies, schema=_REPLY_SCHEMA, orient="row").write_parquet(folder / "replies.parquet")
        table_of(self._measures).write_parquet(folder / "measures.parquet")
        return {"replies": len(self._replies)}
