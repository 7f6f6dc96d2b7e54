"""The assets between the search and the choice of a study that learns its edit."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trimtab.graph.asset import Asset, fields
from trimtab.graph.call import Call, call
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.steer.learned_sweep import learned_sweep
from trimtab.kinds.steer.learning import (
    TrainedEdits,
    neutral_to_train_on,
    plan_after_training,
    require_gradients,
    trained_edits,
)
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.spec import Steer
from trimtab.kinds.steer.sweep import Sweep
from trimtab.stages.directions import Directions


@dataclass(frozen=True)
class LearningAssets:
    trained: Asset[TrainedEdits]
    sweep: Asset[Sweep]
    plan: Call[Plan]
    """It measures KL only on prompts that were not trained on."""


def learning_assets(
    steer: Steer,
    shared: SharedAssets,
    directions: Asset[Directions],
    sweep: Asset[Sweep],
    choose: Call[Choice],
    on_select: Mapping[str, Any],
) -> LearningAssets:
    """`choose` gives the edit that the study would freeze if it learned nothing."""
    untrained = Asset(
        "untrained_choice",
        choose,
        "The best edit without training. Training starts from it, and the learned edit is compared with it.",
        doing="Choosing the edit that training starts from",
        gpu=True,
        show=fields("chosen", "reason", "finalists"),
    )
    trained = Asset(
        "trained_edits",
        call(
            trained_edits,
            activations=shared.activations,
            directions=directions,
            sweep=sweep,
            untrained=untrained,
            train=shared.train,
            learning=steer.learn,
            placebos=steer.placebos,
            seed=shared.seed,
            **on_select,
        ),
        "The edit and its placebos, trained in one run under the KL budget.",
        doing="Training the edit, and random ones for comparison",
        gpu=True,
        show=fields("method", "training", "reason"),
    )
    trained.require(require_gradients, shared.model)
    trained.require(neutral_to_train_on, on_select["neutral"], on_select["plan"])

    plan = call(plan_after_training, on_select["plan"], on_select["neutral"])
    strengths = Asset(
        "learned_sweep",
        call(learned_sweep, trained=trained, budget=steer.kl_budget, **{**on_select, "plan": plan}),
        "The strengths at which the learned edit keeps its KL budget on prompts that it was not trained on.",
        doing="Trying strengths of the trained edit",
        gpu=True,
        show=fields("budget", "points"),
    )
    return LearningAssets(trained, strengths, plan)
