"""Calls of a model that are kept in the store: replies, KL, log-probabilities, margins and their gradients.

A stage that is rerun with one setting changed, or after a crash, repeats only the calls that differ. A whole call is
cached, and not each prompt, because a call's batches are always composed the same way. In bfloat16 that is what makes
a result repeat.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL, Edit, EditSite, Scope
from trimtab.core.errors import BadInput
from trimtab.core.example import Case, Pair, Prompt, Reply
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.model.spec import Margin
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_REPLIES = "replies.parquet"


class Generated(Result):
    decoding: str | None = None
    """Whether the replies were written by CUDA graphs, and if not, why."""


def _write_replies(folder: Path, arms: Sequence[Sequence[Reply]]) -> None:
    lines = [(reply.text, list(reply.tokens), reply.cut_off) for arm in arms for reply in arm]
    schema = pl.Schema({"text": pl.String(), "tokens": pl.List(pl.Int32), "cut_off": pl.Boolean()})
    pl.DataFrame(lines, schema=schema, orient="row").write_parquet(folder / _REPLIES)


def _read_replies(folder: Path, prompts: int) -> list[list[Reply]]:
    table = pl.read_parquet(folder / _REPLIES, glob=False)
    replies = [Reply(text, tuple(ids), cut_off) for text, ids, cut_off in table.iter_rows()]
    return [replies[start : start + prompts] for start in range(0, len(replies), prompts)]


@stage(role="prepare", cache=True)
def generated(
    ctx: StageContext, folder: Path, model: Model, prompts: Hashed[Prompt], edits: Hashed[Edit], tokens: int
) -> Generated:
    from trimtab.backends.exact.generation import generate

    if not model.result.generates:
        raise BadInput("This study needs the model to write replies, and it is an encoder.")
    engine = model.engine(ctx)
    arms = generate(engine, [engine.encoder.encode(prompt) for prompt in prompts.items], edits.items, tokens)
    _write_replies(folder, arms)
    return Generated(decoding=engine.progress.decoding)


@stage(role="prepare", cache=True)
def continued(
    ctx: StageContext, folder: Path, model: Model, sequences: Hashed[Tokens], edits: Hashed[Edit], tokens: int
) -> Generated:
    from trimtab.backends.exact.generation import continue_replies

    engine = model.engine(ctx)
    _write_replies(folder, continue_replies(engine, sequences.items, edits.items, tokens))
    return Generated(decoding=engine.progress.decoding)


def _answered(encoder: Encoder, exchanges: Hashed[tuple[Prompt, Reply]]) -> list[Tokens]:
    return [encoder.encode(prompt).answered(reply.tokens) for prompt, reply in exchanges.items]


@stage(Arrays, role="prepare", cache=True)
def edit_kl(
    ctx: StageContext, folder: Path, model: Model, exchanges: Hashed[tuple[Prompt, Reply]], edits: Hashed[Edit]
) -> Result:
    from trimtab.backends.exact.scoring import divergence

    engine = model.engine(ctx)
    return keep(folder, kl=divergence(engine, _answered(engine.encoder, exchanges), edits.items))


@stage(Arrays, role="prepare", cache=True)
def prompt_kl(
    ctx: StageContext,
    folder: Path,
    model: Model,
    before: Hashed[tuple[Prompt, Reply]],
    after: list[Hashed[tuple[Prompt, Reply]]],
) -> Result:
    from trimtab.backends.exact.scoring import prompt_divergence

    engine = model.engine(ctx)
    return keep(folder, kl=prompt_divergence(engine, *(_answered(engine.encoder, side) for side in (before, *after))))


@stage(Arrays, role="prepare", cache=True)
def model_kl(
    ctx: StageContext,
    folder: Path,
    model: Model,
    other: Model,
    exchanges: Hashed[tuple[Prompt, Reply]],
    others_exchanges: Hashed[tuple[Prompt, Reply]],
    edit: Edit,
) -> Result:
    from trimtab.backends.exact.scoring import model_divergence

    engine, others_engine = model.engine(ctx), other.engine(ctx)
    own, others = _answered(engine.encoder, exchanges), _answered(others_engine.encoder, others_exchanges)
    return keep(folder, kl=model_divergence(engine, others_engine, own, others, edit))


@stage(Arrays, role="prepare", cache=True)
def reply_logprobs(
    ctx: StageContext,
    folder: Path,
    model: Model,
    exchanges: Hashed[tuple[Prompt, str]],
    edits: Hashed[Edit],
    scope_start: int | None,
) -> Result:
    from trimtab.backends.exact.scoring import logprobs

    engine = model.engine(ctx)
    sequences = [replace(engine.encoder.scored(*exchange), scope_start=scope_start) for exchange in exchanges.items]
    lengths = np.array([len(sequence.reply) for sequence in sequences])
    return keep(folder, logprobs=logprobs(engine, sequences, edits.items), lengths=lengths)


def _scored_sides(encoder: Encoder, prompt: Prompt, pair: Pair, margin: Margin) -> list[tuple[Tokens, int]]:
    """The tokens that each reply of a pair is scored on, and the sign of its score in the margin."""
    if margin == "first_difference" and not pair.negative:  # An opening has no other side.
        sides = [(encoder.opening(prompt, pair.positive), 1)]
    else:
        positive, negative = encoder.encode(prompt, pair.positive), encoder.encode(prompt, pair.negative)
        if margin == "first_difference":
            positive, negative = positive.up_to_fork(negative), negative.up_to_fork(positive)
        sides = [(positive, 1), (negative, -1)]
    return [(tokens, sign) for tokens, sign in sides if tokens.reply]


@dataclass(frozen=True)
class _MarginTerms:
    """A case's margin is a weighted sum of its reply tokens' log-probabilities. These are the terms of those sums."""

    sequences: list[Tokens]
    weights: Float[np.ndarray, " tokens"]
    starts: list[int]
    """The index of each case's first weight."""

    @classmethod
    def of(cls, encoder: Encoder, cases: Sequence[Case], margin: Margin) -> "_MarginTerms":
        sequences: list[Tokens] = []
        weights: list[float] = []
        starts = []
        for case in cases:
            starts.append(len(weights))
            for pair in case.pairs:
                for tokens, sign in _scored_sides(encoder, case.prompt, pair, margin):
                    share, count = sign / len(case.pairs), len(tokens.reply)
                    if margin == "mean":
                        weights += [share / count] * count
                    else:  # Only the last token counts, which is where the two replies part.
                        weights += [0.0] * (count - 1) + [share]
                    sequences.append(tokens)
        return cls(sequences, np.array(weights), starts)


@stage(Arrays, role="prepare", cache=True)
def pair_margins(
    ctx: StageContext, folder: Path, model: Model, cases: Hashed[Case], edits: Hashed[Edit], margin: Margin
) -> Result:
    from trimtab.backends.exact.scoring import logprobs

    engine = model.engine(ctx)
    terms = _MarginTerms.of(engine.encoder, cases.items, margin)
    values = logprobs(engine, terms.sequences, edits.items) * terms.weights
    return keep(folder, margins=np.add.reduceat(values, terms.starts, axis=1))


@stage(Arrays, role="prepare", cache=True)
def margin_slopes(
    ctx: StageContext,
    folder: Path,
    model: Model,
    cases: Hashed[Case],
    margin: Margin,
    sites: list[EditSite],
    scope: Scope,
    second_moment: bool,
) -> Result:
    from trimtab.backends.exact.gradients import slopes

    engine = model.engine(ctx)
    terms = _MarginTerms.of(engine.encoder, cases.items, margin)
    total = slopes(engine, terms.sequences, terms.weights, sites, scope, second_moment=second_moment)
    return keep(folder, slopes=total / len(cases.items))


@dataclass(frozen=True)
class CachedModel:
    """A model whose every call is kept in the store."""

    ctx: StageContext
    model: Model

    def replies(self, prompts: Sequence[Prompt], edits: Sequence[Edit], tokens: int) -> list[list[Reply]]:
        """For each edit, its reply of at most `tokens` tokens to each prompt."""
        made = generated(self.ctx, self.model, Hashed(prompts), Hashed(edits), tokens)
        return _read_replies(made.folder, len(prompts))

    def continuations(self, sequences: Sequence[Tokens], edits: Sequence[Edit], tokens: int) -> list[list[Reply]]:
        """For each edit, the at most `tokens` tokens that it adds to each sequence, whose reply may have begun."""
        made = continued(self.ctx, self.model, Hashed(sequences), Hashed(edits), tokens)
        return _read_replies(made.folder, len(sequences))

    def kl(self, exchanges: Sequence[tuple[Prompt, Reply]], edits: Sequence[Edit]) -> Float[np.ndarray, "edits tokens"]:
        """KL from the original model to each edited one, at every token of these replies."""
        return edit_kl(self.ctx, self.model, Hashed(exchanges), Hashed(edits))["kl"]

    def kl_to(
        self,
        other: Model,
        exchanges: Sequence[tuple[Prompt, Reply]],
        edit: Edit = ORIGINAL,
        prompts: Sequence[Prompt] | None = None,
    ) -> Float[np.ndarray, " tokens"]:
        """KL from this model to another with the same vocabulary, at every token of these replies.

        The other model may have an edit, and prompts of its own before the same replies.
        """
        others = list(zip(prompts, (reply for _, reply in exchanges), strict=True)) if prompts else exchanges
        return model_kl(self.ctx, self.model, other, Hashed(exchanges), Hashed(others), edit)["kl"]

    def reworded_kl(
        self, exchanges: Sequence[tuple[Prompt, Reply]], rewordings: Iterable[Sequence[Prompt]]
    ) -> Float[np.ndarray, "rewordings tokens"]:
        """KL from the original prompts to each rewording of them, at every token of the same replies."""
        replies = [reply for _, reply in exchanges]
        reworded = [Hashed(list(zip(prompts, replies, strict=True))) for prompts in rewordings]
        return prompt_kl(self.ctx, self.model, Hashed(exchanges), reworded)["kl"]

    def logprobs(
        self, exchanges: Sequence[tuple[Prompt, str]], edits: Sequence[Edit], scope_start: int | None = None
    ) -> list[Float[np.ndarray, "edits tokens"]]:
        """For each prompt and reply, the log-probability of the reply's tokens under each edit."""
        made = reply_logprobs(self.ctx, self.model, Hashed(exchanges), Hashed(edits), scope_start)
        return np.split(made["logprobs"], np.cumsum(made["lengths"])[:-1], axis=1)

    def margins(self, cases: Sequence[Case], edits: Sequence[Edit], margin: Margin) -> Float[np.ndarray, "edits cases"]:
        """How much each edited model prefers each case's positive replies to its negative ones."""
        return pair_margins(self.ctx, self.model, Hashed(cases), Hashed(edits), margin)["margins"]

    def slopes(
        self, cases: Sequence[Case], margin: Margin, sites: list[EditSite], scope: Scope, *, ablate: bool
    ) -> np.ndarray:
        """The gradient of the mean margin at each site, from which any direction's effect can be estimated."""
        return margin_slopes(self.ctx, self.model, Hashed(cases), margin, sites, scope, ablate)["slopes"]
