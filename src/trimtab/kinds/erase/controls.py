"""An eraser's controls: random subspaces whose erasure changes the residual stream at least as much as it does."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trimtab.core.edit import Edit, Step
from trimtab.core.example import Prompt
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.methods.erasers import random_erasures
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


@stage(Arrays, role="prepare", cache=True)
def change_sizes(
    ctx: StageContext, folder: Path, model: Model, exchanges: Hashed[tuple[Prompt, str]], steps: Hashed[Step]
) -> Result:
    """For erasing steps at one layer, the root mean square length of their changes to the tokens that a loss rests on.

    An eraser is fitted at one position of each text, but acts on the others too, where it may change far more.
    """
    from trimtab.kinds.erase.sizes import root_mean_square_changes

    engine = model.engine(ctx)
    sequences = [engine.encoder.scored(*exchange).without_last() for exchange in exchanges.items]
    return keep(folder, sizes=root_mean_square_changes(engine, sequences, steps.items))


def random_steps(
    train: ProbeDataset, site: tuple[int, str], rank: int, count: int, seed: int, device: str
) -> list[Step]:
    """Steps that erase random subspaces of this rank, at a layer and position."""
    layer, _ = site
    return [erasure.step(layer) for erasure in random_erasures(train.at(*site), train.task, rank, count, seed, device)]


def scaled_up(steps: Sequence[Step], sizes: Sequence[float], eraser_size: float) -> list[Step]:
    """Steps whose changes have these sizes, each made to change at least as much as the eraser.

    One that changes more already is left whole. Scaled down to a faint eraser's size, it would lose even to the
    sampling noise in that eraser's direction.
    """
    factors = [eraser_size / size if 0 < size < eraser_size else 1.0 for size in sizes]
    return [replace(step, alpha=factor) for step, factor in zip(steps, factors, strict=True)]


def matched_controls(
    ctx: StageContext, model: Model, exchanges: Sequence[tuple[Prompt, str]], eraser: Step, random: Sequence[Step]
) -> list[Edit]:
    """The random erasures, each scaled up until it changes these exchanges' activations as much as the eraser does."""
    eraser_size, *sizes = change_sizes(ctx, model, Hashed(exchanges), Hashed([eraser, *random]))["sizes"].tolist()
    return [Edit((step,)) for step in scaled_up(random, sizes, eraser_size)]
