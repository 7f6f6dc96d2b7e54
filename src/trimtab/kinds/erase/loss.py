"""Measure how much erasers raise the model's loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL, Edit, Step
from trimtab.core.errors import BadInput, listing
from trimtab.core.example import Prompt
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.evaluate.probe_dataset import ProbeDataset, to_predict
from trimtab.kinds.erase.spec import Erasing
from trimtab.methods.probes import Task
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.context_length import require_fit, token_counts
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval


@dataclass(frozen=True)
class Losses:
    """The model's loss on each example. A language model's is in nats per token, where there is one to predict."""

    original: Float[np.ndarray, " examples"]
    rises: Float[np.ndarray, "edits examples"]
    """How much each edit adds to the loss. It is infinite where the edit broke the model."""
    groups: list[str]

    def mean_rise(self, edit: int) -> Interval | None:
        """The mean rise under the edit with this index, or None if that edit broke the model."""
        return _mean_rise(self.rises[edit], self.groups)


def _mean_rise(rises: Float[np.ndarray, " examples"], groups: Sequence[str]) -> Interval | None:
    return mean_interval(rises, groups) if np.isfinite(rises).all() else None


def exchanges_of(rows: ProbeDataset, continuations: Mapping[str, str] | None) -> list[tuple[Prompt, str]]:
    """For each example, a prompt and the text whose loss is measured after it."""
    if continuations is None:
        return [to_predict(example) for example in rows.examples]
    missing = set(rows.classes) - set(continuations)
    if missing:
        raise BadInput(f"`erase.continuations` lacks the classes {listing(sorted(missing), 5)}.")
    prompts = [replace(example.prompt, text=example.prompt.text + example.reply) for example in rows.examples]
    return [(prompt, continuations[name]) for prompt, name in zip(prompts, rows.classes, strict=True)]


def require_a_loss(ctx: StageContext, model: Model, task: Task, heldout: HeldoutSplit, spec: Erasing) -> None:
    """Refuse held-out texts on which the model's loss cannot be measured."""
    rows = ProbeDataset(heldout.rows, task, limit=spec.examples)
    exchanges = exchanges_of(rows, spec.continuations)
    if not any(token_counts(ctx, model, Hashed(exchanges)).result.scored):
        raise BadInput("The held-out texts are one token long, so they have no loss. Give `erase.continuations`.")
    key = "erase.continuations" if spec.continuations else "erase"
    require_fit(ctx, model, key, exchanges)


def losses_under(
    ctx: StageContext, model: Model, edits: Sequence[Edit], rows: ProbeDataset, continuations: Mapping[str, str] | None
) -> Losses:
    """The original model's loss on these rows, and its rise under each edit. Edits skip a text's first token."""
    exchanges = exchanges_of(rows, continuations)
    logprobs = CachedModel(ctx, model).logprobs(exchanges, [ORIGINAL, *edits], scope_start=1)
    measured = [index for index, tokens in enumerate(logprobs) if tokens.size]
    losses = -np.stack([logprobs[index].mean(axis=1) for index in measured], axis=1)  # Edits by examples.
    rises = np.nan_to_num(losses[1:] - losses[0], nan=np.inf)
    groups = rows.groups
    return Losses(losses[0], rises, [groups[index] for index in measured])


@stage(Arrays, role="prepare", cache=True)
def rises_with_norms_held(
    ctx: StageContext, folder: Path, model: Model, exchanges: Hashed[tuple[Prompt, str]], step: Step
) -> Result:
    """For each exchange that has a token to predict, the rise in its loss under the step with the norms held."""
    from trimtab.backends.exact.held_norms import change_with_norms_held

    engine = model.engine(ctx)
    sequences = [replace(engine.encoder.scored(*exchange), scope_start=1) for exchange in exchanges.items]
    ends = np.cumsum([len(sequence.reply) for sequence in sequences])
    changes = np.split(change_with_norms_held(engine, sequences, step), ends[:-1])
    return keep(folder, rises=np.array([-tokens.mean() for tokens in changes if tokens.size]))


def mean_rise_with_norms_held(
    ctx: StageContext, model: Model, exchanges: Sequence[tuple[Prompt, str]], step: Step, groups: Sequence[str]
) -> Interval | None:
    """The rise in loss when the model's norms do not feel the step's change. `groups` are those of Losses."""
    return _mean_rise(rises_with_norms_held(ctx, model, Hashed(exchanges), step)["rises"], groups)
