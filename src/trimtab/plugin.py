"""The names that a plug-in needs to add a kind of study. `docs/architecture.md` shows how they are used."""

from trimtab.core.artifact import Artifact, Tested
from trimtab.core.edit import Direction
from trimtab.core.result import Result
from trimtab.core.spec import Spec
from trimtab.display.figures import interval, number
from trimtab.evaluate.canary import Canary
from trimtab.graph.asset import VERDICT_FIELDS, Asset, Registration, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.groups_needed import GroupsNeeded, heldout_rows
from trimtab.graph.kind import ChosenDirection, KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds, StudySettings
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.registry import register
from trimtab.stages.activations import Activations
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions, DirectionsResult, save_directions
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, groups_to_rule_out, mean_interval
from trimtab.stats.verdict import Criterion, TrackedMetric, Verdict, above_zero, at_most, judged

__all__ = [
    "VERDICT_FIELDS",
    "Activations",
    "Artifact",
    "Asset",
    "CachedModel",
    "Canary",
    "ChosenDirection",
    "Cost",
    "Criterion",
    "DataNeeds",
    "DataSize",
    "Direction",
    "Directions",
    "DirectionsResult",
    "GroupsNeeded",
    "HeldoutSplit",
    "Interval",
    "KindAssets",
    "Model",
    "Registration",
    "Result",
    "SelectSplit",
    "SharedAssets",
    "Spec",
    "StageContext",
    "StudyKind",
    "StudySettings",
    "Tested",
    "TrackedMetric",
    "TrainSplit",
    "Verdict",
    "above_zero",
    "at_most",
    "call",
    "fields",
    "groups_to_rule_out",
    "heldout_rows",
    "interval",
    "judged",
    "mean_interval",
    "number",
    "register",
    "save_directions",
    "stage",
]
