"""A kind of study: all that the pipeline, the report, audits and nights need to know about one section."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from trimtab.core.artifact import Artifact
from trimtab.core.code_hash import code_hash_of, module_hash
from trimtab.core.example import Example
from trimtab.core.hashing import digest
from trimtab.core.spec import Spec
from trimtab.evaluate.canary import Canary
from trimtab.graph.asset import Asset
from trimtab.graph.call import Call
from trimtab.graph.estimate import Cost, DataSize, ShownExample
from trimtab.graph.groups_needed import GroupsNeeded
from trimtab.graph.needs import DataNeeds, StudySettings
from trimtab.graph.replay import Comparison, Replay
from trimtab.graph.shared import SharedAssets
from trimtab.model.tokens import Encoder
from trimtab.stages.directions import Directions
from trimtab.stats.verdict import Verdict

S = TypeVar("S", bound=Spec)


@dataclass(frozen=True)
class ChosenDirection:
    """The direction that a section stands for. It is what `promote` approves and `load_direction` gives."""

    asset: Asset[Directions]
    """The asset that holds it, which must have a `registration`."""
    name: Call[str | None] | None = None
    """Gives its name, if the asset's registration does not know which direction was chosen."""


@dataclass(frozen=True, kw_only=True)
class Retesting:
    """The exceptions to the rule that a retest takes every frozen asset just as the original result has it."""

    measured_again: Sequence[Asset] = ()
    """Frozen assets that only measure the model, and so are made anew on the other one."""
    carried_over: Mapping[Asset, Callable[[Call], Call]] = field(default_factory=dict)
    """For a frozen asset that names its model: from the original's artifact, the call that makes it name the other."""


@dataclass(frozen=True, kw_only=True)
class KindAssets:
    """The assets of one section. All that these are made from is in the study's graph too."""

    verdict: Asset
    """Made by an `evaluate` stage whose result is a Verdict. The study's verdict is the weakest of its sections'."""
    frozen: Sequence[Asset]
    """What nights, replays and retests take as it was accepted, the choice first. With none, there are no nights."""
    direction: ChosenDirection | None
    canary: Asset[Artifact[Canary]] | None
    """A few measurements that each night takes again without the cache, to notice drift."""
    adapter: Asset | None = None
    """The trained adapter that the section stands for. `promote` approves it, in place of any section's direction."""
    shown: Sequence[Asset] = ()
    """The assets besides the verdict whose results the template gets as `parts`.

    A result's `remarks` are shown beside the verdict, and the files in its `attachments` go beside the report.
    """
    others: Sequence[Asset] = ()
    """Further assets that the report waits for and audits cover."""
    scores: Asset | None = None
    """The asset that holds the table of scores by example, if that is not the verdict."""
    page: Call[Artifact] | None = None
    """A `report` stage. The keys of its result are added to the report's content, and its `attachments` are copied."""
    about: Mapping[str, Any] = field(default_factory=dict)
    """Settings that the template needs. They are added to the report's `about`."""
    mlflow_files: Mapping[Asset, str] = field(default_factory=dict)
    """By asset, a file of its artifact that is logged to MLflow beside the report, if it has that file."""
    replay: Callable[[Replay], Iterable[Comparison]] = lambda _: ()
    """What a replay compares besides the verdict and its `figure`."""
    changes: Callable[[Mapping[Asset, Any], Mapping[Asset, Any]], Iterable[str]] = lambda *_: ()
    """Words for what differs between the accepted artifacts and a night's, besides the model, files and rows."""
    retesting: Retesting = field(default_factory=Retesting)

    folders: Sequence[str] = ()
    """The keys of the headline that name a place in the store. A run's result gives each as a whole path."""
    groups_needed: Sequence[GroupsNeeded] = ()
    """The held-out groups that its criteria need. Unless "Groups" is among them, that one counts the whole split."""
    warnings: Sequence[Call[list[str]]] = ()
    """Calls that give sentences for `trimtab check` to warn with. One that needs a model's weights is passed over."""

    def __post_init__(self) -> None:
        stage = self.verdict.make.stage
        if not (stage and stage.role == "evaluate" and issubclass(self.verdict.gives.result_type(), Verdict)):
            raise TypeError(
                f"The asset {self.verdict.name} must be made by an `evaluate` stage that returns a Verdict."
            )
        if self.direction and not self.direction.asset.registration:
            raise TypeError(f"The asset {self.direction.asset.name} holds a direction, so it needs a `registration`.")

    @property
    def parts(self) -> Sequence[Asset]:
        """The assets whose results the template gets. A section with a `page` presents its verdict there."""
        return list(self.shown) if self.page else [self.verdict, *self.shown]


@dataclass(frozen=True, eq=False)
class StudyKind(Generic[S]):
    key: str
    """The section's key in a study file, and in the JSON of its result."""
    spec: type[S]
    build: Callable[[S, SharedAssets], KindAssets]
    """Declares the section's assets. It is called whenever definitions load, so it must read no file and no model."""
    _: KW_ONLY
    title: str
    """The section's heading in the report."""
    estimate: Callable[[S, DataSize], Cost]
    needs: Callable[[S, StudySettings], DataNeeds] = lambda *_: DataNeeds()
    template: Path | str = '{% extends "base_section.html" %}'
    """The file, or the Jinja text, of its section of the report. The default shows the headline's figures."""
    charts: str | None = None
    """The name of a module of trimtab that the template gets as `charts`. It is imported only to write a report."""
    default_prompts: Path | None = None
    """For a kind that needs no contrast set, and so is a study of its own on `prompts`: the usual prompts."""
    has_own_rows: bool = False
    """Whether the section reads a data set of its own, through `section_rows`, and so needs none of the study's."""
    stands_alone: bool = False
    """Whether the section names all of its own data, and so goes with no other section, data, `prompts` or `read`."""
    trains_its_model: bool = False
    """Whether the section can take a model that is `untrained`, which it then trains from random weights."""
    example: Callable[[S, Encoder, Sequence[Example]], ShownExample | None] | None = None
    """What `trimtab check` shows for a study with this section alone, if that is not the tokens that `read` names."""
    main_settings: Mapping[str, str] = field(default_factory=dict)
    """The settings that Dagster's Launchpad offers: each one's name there, and its key within the section."""
    metric_prefix: str | None = None
    """What the names of its headline's figures start with in MLflow, if not its key."""

    @property
    def template_text(self) -> str:
        return self.template.read_text(encoding="utf-8") if isinstance(self.template, Path) else self.template

    @property
    def presentation_hash(self) -> str:
        """The hash of all that its section of the report is written with."""
        included = sorted(self.template.parent.glob("*.html")) if isinstance(self.template, Path) else []
        templates = [self.template_text, *(path.read_text(encoding="utf-8") for path in included)]
        return digest([self.title, templates, self.charts and module_hash(self.charts), code_hash_of(self.build)()])
