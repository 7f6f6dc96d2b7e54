"""Train a tuned lens, test it beside the logit lens, and put a direction into words."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import to_predict
from trimtab.kinds.probe.spec import Lens
from trimtab.model.tokens import Encoder, Tokens
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, Split, TrainSplit
from trimtab.stages.stage_context import Facts, StageContext, stage
from trimtab.stats.intervals import mean_interval
from trimtab.stats.verdict import Criterion, above_zero, judged

if TYPE_CHECKING:
    from torch import Tensor

_LENS = "lens.safetensors"
_TOKENS_EACH = 64
_SHOWN = 8


def _sequences(ctx: StageContext, model: Model, split: Split, budget: int) -> tuple[list[Tokens], list[str]]:
    """The split's first `budget` tokens, a few from each text, and each token's group."""
    encoder: Encoder = model.encoder(ctx)
    sequences: dict[Tokens, str] = {}
    for example in split.examples:
        tokens = encoder.scored(*to_predict(example))
        if (tokens := replace(tokens, ids=tokens.ids[: _TOKENS_EACH + 1], masked=())) not in sequences:
            sequences[tokens] = example.group
            if (budget := budget - len(tokens) + 1) <= 0:
                break
    if len(groups := [group for tokens, group in sequences.items() for _ in tokens.ids[1:]]) < 2:
        raise BadInput(f"The texts of the {split.facts['split']} split are too short for a lens.")
    return list(sequences), groups


@stage(Artifact, version=1, cache=True)
def lens_tokens(ctx: StageContext, folder: Path, model: Model, split: Split, budget: int) -> Facts:
    """Count the tokens that a lens can take from a split, and refuse a split with too few."""
    _, groups = _sequences(ctx, model, split, budget)
    return {"tokens": len(groups)}


def _states(ctx: StageContext, model: Model, split: Split, budget: int) -> tuple["Tensor", list[str]]:
    """Every layer at the tokens of `_sequences`, and each token's group."""
    from trimtab.backends.exact.lenses import token_states

    sequences, groups = _sequences(ctx, model, split, budget)
    return token_states(model.engine(ctx), sequences), groups


@stage(Artifact, version=1)
def tuned_lens(
    ctx: StageContext, folder: Path, model: Model, train: TrainSplit, select: SelectSplit, spec: Lens, seed: int
) -> Facts:
    from safetensors.torch import save_file

    from trimtab.backends.exact.lenses import lens_kl, train_translator

    engine, (fitting, _) = model.engine(ctx), _states(ctx, model, train, spec.train_tokens)
    choosing, translators = _states(ctx, model, select, spec.test_tokens // 4)[0], {}
    for layer in ctx.progress.track(range(model.depth), "Training lenses"):
        tried = train_translator(engine, fitting[layer], fitting[-1], spec.steps, seed)
        translators[str(layer)] = min(tried, key=lambda one: lens_kl(engine, choosing[layer], choosing[-1], one).mean())
    save_file(translators, folder / _LENS)
    return {"tokens": fitting.shape[1]}


@stage(Artifact, version=1)
def lens_verdict(
    ctx: StageContext, folder: Path, model: Model, lens: Artifact, heldout: HeldoutSplit, tokens: int
) -> Facts:
    from safetensors.torch import load_file

    from trimtab.backends.exact.lenses import lens_kl

    engine, translators = model.engine(ctx), load_file(lens.folder / _LENS)
    states, groups = _states(ctx, model, heldout, tokens)
    kls = np.array(
        [
            [lens_kl(engine, states[layer], states[-1], one) for one in (None, translators[str(layer)])]
            for layer in ctx.progress.track(range(model.depth), "Testing lenses")
        ]
    )
    layers = [
        {"layer": at, "logit": mean_interval(kl[0], groups), "tuned": mean_interval(kl[1], groups)}
        for at, kl in enumerate(kls)
    ]
    gain, better = (
        mean_interval((kls[:, 0] - kls[:, 1]).mean(axis=0), groups),
        int((np.diff(kls.mean(axis=2)) < 0).sum()),
    )
    told = f"It is closer to the final prediction than the logit lens at {better} of {model.depth} layers, "
    told += f"by {interval(gain)} nats on average."
    found = {"headline": {"layers": layers}, "figure": gain.value, "tokens": len(groups), "remarks": []}
    return found | judged([Criterion("Tuned lens", above_zero(gain), told)], len(set(groups)), ["Tuned lens"])


@stage(Artifact, version=1)
def readout(
    ctx: StageContext, folder: Path, model: Model, directions: Directions, name: str | None, rows: list[str]
) -> Facts:
    """The tokens that a direction promotes, and the neurons that write along it. `rows` name its rows."""
    if name not in directions.by_name or directions.by_name[name].site != "residual":
        return {"rows": []}
    from trimtab.backends.exact.lenses import aligned_neurons, promoted_tokens

    engine, direction = model.engine(ctx), directions.by_name[name]
    found, vectors, layers = [], direction.rows, direction.row_layers
    if len(rows) < len(vectors):  # They act together, so the longest speaks for them.
        longest = int(np.linalg.norm(vectors, axis=1).argmax())
        vectors, layers = vectors[longest : longest + 1], layers[longest : longest + 1]
    for row, vector, layer in zip(rows, vectors, layers, strict=True):
        if vector.any():
            raised, lowered = promoted_tokens(engine, vector, direction.norm, _SHOWN)
            neurons = aligned_neurons(engine, vector, layer, 3)
            found.append({"name": row, "raised": raised, "lowered": lowered, "neurons": neurons})
    return {"rows": found}
