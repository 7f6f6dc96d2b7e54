"""What a replay compares of a steering study, besides its verdict."""

from collections.abc import Iterator

import numpy as np

from trimtab.graph.replay import Comparison, Replay, compared
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.steer.choosing_assets import ChoosingAssets
from trimtab.kinds.steer.data_assets import NeutralAssets
from trimtab.kinds.steer.evaluating_assets import EvaluatingAssets
from trimtab.kinds.steer.trial import SelectTrial
from trimtab.kinds.steer.verdict import SteerVerdict
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions

_LEAST_KL_TOLERANCE = 1e-4


def _least_cosine(stored: Directions, refitted: Directions) -> float:
    """A direction that is no longer there has a cosine of zero."""
    cosines = [
        float(np.vdot(direction.unit, refitted.by_name[name].unit)) if name in refitted.by_name else 0.0
        for name, direction in stored.by_name.items()
    ]
    return min(cosines)


def _compared_kl(name: str, stored: float | None, replayed: float | None, replay: Replay) -> Comparison:
    return compared(name, stored, replayed, _LEAST_KL_TOLERANCE + replay.tolerances.kl * (stored or 0))


def _heldout_kl(verdict: SteerVerdict) -> float | None:
    return verdict.damage.kl.value if verdict.damage and verdict.damage.kl else None


def _behaviour_levels(verdict: SteerVerdict) -> tuple[float | None, float | None]:
    return (verdict.effect.before, verdict.effect.after) if verdict.effect else (None, None)


def _of_the_choice(
    shared: SharedAssets, neutral: NeutralAssets, choosing: ChoosingAssets, replay: Replay
) -> Iterator[Comparison]:
    refitted: Directions = replay.again(choosing.directions)
    cosine = _least_cosine(replay.stored(choosing.directions), refitted)
    yield compared("The least cosine of a direction with its refit", 1, cosine, replay.tolerances.cosine)

    choice = replay.stored(choosing.choice)
    if choice.chosen is None:
        return
    # A search may have made the chosen direction itself, and then there is no refit of it.
    direction = refitted.by_name.get(choice.chosen.direction, choice.direction)
    cached_model = CachedModel(replay.ctx, replay.again(shared.model))
    trial = SelectTrial(
        cached_model, replay.again(shared.select), replay.again(neutral.select), replay.again(choosing.plan)
    )
    (select_kl,) = trial.kl([(direction, choice.chosen.strength)]).tolist()
    yield _compared_kl("The choice's KL on the select split", choice.chosen.kl, select_kl, replay)


def _of_the_evaluation(evaluating: EvaluatingAssets, replay: Replay) -> Iterator[Comparison]:
    stored: SteerVerdict = replay.stored(evaluating.verdict).result
    replayed: SteerVerdict = replay.again(evaluating.verdict).result
    yield _compared_kl("Held-out KL", _heldout_kl(stored), _heldout_kl(replayed), replay)
    is_length = stored.scorer and stored.scorer.text and not stored.scorer.bounds  # Its tolerance is relative.
    names = ("The original model's behaviour", "The edited model's behaviour")
    for name, was, now in zip(names, _behaviour_levels(stored), _behaviour_levels(replayed), strict=True):
        scale = max(1, was or 0) if is_length else 1
        yield compared(name, was, now, scale * replay.tolerances.behaviour)


def comparisons(
    shared: SharedAssets, neutral: NeutralAssets, choosing: ChoosingAssets, evaluating: EvaluatingAssets, replay: Replay
) -> Iterator[Comparison]:
    """Compare the directions, the chosen edit's KL on the select split, and the held-out figures."""
    if not replay.is_of_a_retest:
        yield from _of_the_choice(shared, neutral, choosing, replay)
    if replay.stored(choosing.choice).chosen:
        yield from _of_the_evaluation(evaluating, replay)
