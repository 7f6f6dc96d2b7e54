"""Assets: the named artifacts of a study, which people see and materialize in Dagster."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from trimtab.core.artifact import Artifact
from trimtab.data_contracts.validation import Validation
from trimtab.graph.call import Call, Node, artifact_class, call, nodes_in

A_co = TypeVar("A_co", bound=Artifact, covariant=True)

Metadata = Mapping[str, Any]
"""What Dagster shows of an asset. A list of dicts is shown as a table, and an Image as a picture."""


class Image(NamedTuple):
    title: str
    uri: str


def fields(*names: str) -> Callable[[Artifact], Metadata]:
    """Show these keys of an artifact's stored result."""

    def shown(artifact: Artifact) -> Metadata:
        return {name: artifact.facts[name] for name in names if artifact.facts.get(name) is not None}

    return shown


VERDICT_FIELDS = fields("verdict", "remarks", "gates")


class _Part(Node[slice]):
    pass


PART = _Part()
"""In the call that is given to `Asset.shard`, this stands for the slice of the work that one worker does."""


@dataclass(frozen=True, eq=False)
class Contract:
    """A check on an asset's data. It is a blocking check in Dagster, and is verified whenever the asset is used."""

    name: str
    description: str
    check: Call[Validation]


@dataclass(frozen=True)
class Registration:
    """How an asset's directions are registered in MLflow, where each becomes a version of the study's model."""

    chosen: Callable[[Any], str | None] = lambda _: None
    """Gives the name of the direction that was chosen, from the artifact."""
    alias: str | None = None
    """The alias that the chosen direction gets."""
    among: "Asset | None" = None
    """The asset that the directions were chosen from. Those that it holds too are registered as its own."""


@dataclass(eq=False)
class Asset(Node[A_co], Generic[A_co]):
    """An artifact with a name in the study's graph. The assets among its call's arguments are its dependencies."""

    name: str
    make: Call[A_co]
    description: str
    _: KW_ONLY
    doing: str | None = None
    """What progress calls the step that makes it, such as "Training the monitor". By default, its description."""
    gpu: bool = False
    """Whether making it may load a model's weights."""
    source: bool = False
    """Whether it only reads the user's files. A source is brought up to date whenever it is needed."""
    replayed: bool = True
    """False where making it needs what trimtab does not keep. A replay then takes it as it was stored."""
    reads: Sequence[str] | None = None
    """For a source, the keys of the study that name its files. If they are not given, it counts as reading all."""
    paths: Sequence[Path] = ()
    """For a source, any files or folders that it reads and that are no data set."""
    show: Callable[[Any], Metadata] | None = None
    """Gives the metadata that Dagster shows, from the artifact."""
    registration: Registration | None = None
    label: str | None = None
    """What a night calls the asset when its content has changed, such as "the held-out rows"."""
    apart_from: "Sequence[Asset] | None" = None
    """For held-out rows, the only splits that a night must find them apart from. By default, all fitted ones."""
    contracts: list[Contract] = field(default_factory=list, init=False)
    preconditions: list[Call[Any]] = field(default_factory=list, init=False)
    shards: list[Call[Any]] = field(default_factory=list, init=False)
    more_metadata: list[Call[Metadata]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        if not artifact_class(self.make.gives):
            raise TypeError(
                f"The asset {self.name} must be made by a stage, or by a function that returns an artifact."
            )

    def __repr__(self) -> str:
        return f"Asset({self.name!r})"

    @property
    def gives(self) -> type[Artifact]:
        return artifact_class(self.make.gives) or Artifact

    @property
    def loads_weights(self) -> bool:
        return self.gpu and not self.source

    @property
    def inputs(self) -> list["Asset"]:
        return assets_behind(self.make)

    def contract(self, name: str, description: str, check: Call[Validation]) -> None:
        self.contracts.append(Contract(name, description, check))

    def require(self, rule: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Add a precondition: a call that raises BadInput where making this asset could not succeed.

        `trimtab check` applies every precondition that needs no weights, and so does a run before it loads any. A
        night applies only those of the assets that it makes anew.
        """
        self.preconditions.append(call(rule, *args, **kwargs))

    def shard(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        """Add work that a cluster divides among its workers first. One of its arguments is PART.

        Its results reach the asset through the cache, so the asset is the same with or without a cluster.
        """
        self.shards.append(call(work, *args, **kwargs))

    def also_show(self, metadata: Callable[..., Metadata], /, *args: Any, **kwargs: Any) -> None:
        """Add metadata that needs more than the asset's own artifact."""
        self.more_metadata.append(call(metadata, *args, **kwargs))


def assets_behind(value: Any) -> list[Asset]:
    """The nearest assets that a call or an argument rests on."""
    found: list[Asset] = []
    for node in nodes_in(value):
        if isinstance(node, Asset):
            found.append(node)
        elif isinstance(node, Call):
            found += assets_behind(dict(node.arguments))
    return list(dict.fromkeys(found))


def with_upstream(assets: Iterable[Asset], stop_at: Callable[[Asset], bool] = lambda _: False) -> list[Asset]:
    """These assets and all that they are made from, each after its own inputs."""
    ordered: dict[Asset, None] = {}

    def visit(asset: Asset) -> None:
        if asset not in ordered:
            for upstream in [] if stop_at(asset) else asset.inputs:
                visit(upstream)
            ordered[asset] = None

    for asset in assets:
        visit(asset)
    return list(ordered)
