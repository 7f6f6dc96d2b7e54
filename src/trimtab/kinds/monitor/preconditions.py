"""What a monitor study refuses before any weights are loaded."""

from trimtab.kinds.monitor.contexts import some_of_each
from trimtab.kinds.monitor.data import side_examples
from trimtab.kinds.monitor.evaluate import ORDINARY_PER_BURIED
from trimtab.kinds.monitor.fit import reader_for, watched_layers
from trimtab.kinds.monitor.spec import FitSettings
from trimtab.kinds.monitor.training import training_examples
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, SideSets, TrainSplit
from trimtab.stages.stage_context import StageContext


def require_layers(model: Model, spec: FitSettings) -> None:
    """Refuse layers that the model does not have."""
    watched_layers(spec, model.depth)


def require_readable_conversations(
    ctx: StageContext,
    model: Model,
    train: TrainSplit,
    ordinary_train: TrainSplit | None,
    select: SelectSplit,
    ordinary_select: SelectSplit,
    heldout: HeldoutSplit,
    ordinary_heldout: HeldoutSplit,
    side_sets: SideSets,
    spec: FitSettings,
) -> None:
    """Refuse a study in which the model could not read, or could not reply to, an example that it will be given."""
    reader = reader_for(ctx, model, spec, train, select)
    training = training_examples(train, ordinary_train, spec)
    ordinary_tested = ordinary_heldout.examples[: spec.examples]
    sets = [
        *training,
        select.examples,
        heldout.examples,
        ordinary_select.examples[: spec.examples],
        ordinary_tested,
        *side_examples(side_sets).values(),
    ]
    reader.require_readable([example for examples in sets for example in examples])

    # The multi-turn test has the model reply to some prompts, even where the monitor reads no replies.
    if reader.turns == "user" and model.result.generates:
        few = some_of_each(heldout.examples, spec.buried)
        others = reader.ready(ordinary_tested)[: ORDINARY_PER_BURIED * spec.buried]
        reader.require_answerable([*few, *others])
