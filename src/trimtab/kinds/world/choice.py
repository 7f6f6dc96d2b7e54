"""Choose where and how strongly to edit, on the select split. Each control makes the same choice for itself."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.artifact import Artifact, Tested
from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.kinds.world.changes import cases_of
from trimtab.kinds.world.fit import WorldProbes
from trimtab.kinds.world.sample import FirstTokens, Sample
from trimtab.kinds.world.sequences import sequences_in
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


class Setting(Result):
    layer: int
    """The edit acts here, and at each later layer that was probed, except the model's last."""
    strength: float

    def by_layer(self, layers: Sequence[int]) -> Float[np.ndarray, " layers"]:
        return self.strength * (np.array(layers) >= self.layer)


class ChoiceResult(Result):
    changes: int
    """The number that the choice was made on. With none, nothing is edited."""
    settings: list[Setting]
    """One for each arm, in the order of `Arms`."""
    errors: list[float]
    """The mean errors of each arm with its setting."""


class EditChoice(Artifact):
    result: ChoiceResult

    def as_tested(self) -> Tested | None:
        """The placebos are the draw of a try, and no part of what it tests."""
        if not self.result.settings:
            return None
        own = self.result.settings[0]
        identity = digest([self.record["inputs"]["probes"]["content"], own.layer, own.strength])
        return Tested("state edit", identity, own.layer, own.strength)


@stage(EditChoice, role="fit")
def world_edit(
    ctx: StageContext,
    folder: Path,
    model: Model,
    probes: WorldProbes,
    select: SelectSplit,
    strengths: Sequence[float],
    most_steps: int,
    most_changes: int,
    placebos: int,
    seed: int,
) -> ChoiceResult:
    """Each arm takes the setting that leaves it the fewest errors. Of equals, it takes the weakest."""
    from trimtab.kinds.world.arms import Arms

    encoder = model.encoder(ctx)
    sample = Sample.of(select.rows, encoder, most_steps)
    cases = cases_of(sample, probes.result.labellings[0], FirstTokens(encoder), most_changes)
    if not cases:
        if any(sequence.changes for sequence in sample.sequences):
            raise BadInput(
                "No change in the select split can be tested. Each has a label that the train split lacks, or leaves "
                "the first tokens of the valid steps as they were."
            )
        if any(sequence.changes for sequence in sequences_in(select.rows)):
            raise BadInput(
                f"The select split has `changes`, but none in the {len(sample.sequences):,} sequences that were read. "
                "Raise `world.most_steps`, or give more sequences a change."
            )
        return ChoiceResult(changes=0, settings=[], errors=[])

    arms = Arms(model.engine(ctx), probes, placebos, seed)
    grid = product(sorted(set(strengths)), reversed(arms.layers))
    settings = [Setting(layer=layer, strength=strength) for strength, layer in grid]
    by_layer = np.stack([setting.by_layer(arms.layers) for setting in settings])
    errors = arms.errors(cases, by_layer[None]).changed.mean(axis=0)
    chosen = [settings[index] for index in errors.argmin(axis=1)]
    return ChoiceResult(changes=len(cases), settings=chosen, errors=errors.min(axis=1).tolist())
