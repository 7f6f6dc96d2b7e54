"""The keys of a study file."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from trimtab.core.edit import Scope
from trimtab.core.spec import Name, Spec
from trimtab.data.spec import BenchmarkSource, ContrastSource, ReplySource, RowSource, Source, TextSource, TripleSource
from trimtab.engine.spec import ModelSpec, Reading
from trimtab.export import EXPORTERS
from trimtab.methods.forms import Extraction
from trimtab.methods.operations import Kind
from trimtab.methods.scorers import AnyScorer, Scorer
from trimtab.methods.scorers.judge import Judge, JudgeSpec
from trimtab.methods.search import SEARCHES
from trimtab.study.presets import PRESETS, with_preset
from trimtab.study.probing import Erasing, Layers, Lens, Probing

BUNDLED = Path(str(files("trimtab.studies")))

Positive = Annotated[float, Field(gt=0)]


class Sizes(Spec):
    """How many prompts and tokens each measure uses."""

    reply_tokens: int = Field(32, ge=1)
    select_prompts: int = Field(32, ge=2)
    race_prompts: int = Field(8, ge=1)
    heldout_prompts: int = Field(256, ge=2)
    kl_prompts: int = Field(32, ge=2)
    kl_tokens: int = Field(24, ge=1)


class Tolerances(Spec):
    kl: Positive = 1.5
    """A multiple of the budget."""
    degenerate: Positive = 0.1


class Steer(Spec):
    behaviour: AnyScorer | None = None
    judge: JudgeSpec | None = None
    goal: Literal["increase", "decrease"] = "increase"
    edit: Kind = "add"
    scope: Scope = "all"
    kl_budget: Positive = 0.1
    layers: Layers | None = None
    strengths: tuple[Positive, ...] | None = Field(None, min_length=1, max_length=100)
    search: Annotated[str, AfterValidator(SEARCHES.known)] | None = None
    finalists: int = Field(3, ge=1, le=100)
    trials: int = Field(64, ge=1, le=10_000)
    opening: str | None = Field(None, pattern=r"\S")
    gate: ContrastSource | None = None
    placebos: int = Field(19, ge=19, le=9999)
    kl_matched_placebos: int = Field(3, ge=0)
    ask: str | None = Field(None, min_length=1)
    sizes: Sizes = Sizes()
    tolerances: Tolerances = Tolerances()

    @model_validator(mode="after")
    def _strengths_need_a_grid(self) -> Self:
        if self.strengths and self.search == "guided":
            raise ValueError("the guided search picks its own strengths; remove `strengths` or use `search: grid`")
        if self.search in ("joint", "remove_and_induce") and self.edit != "ablate":
            raise ValueError(f"`search: {self.search}` needs `edit: ablate`")
        if self.search == "remove_and_induce" and self.goal != "decrease":
            raise ValueError("`search: remove_and_induce` needs `goal: decrease`")
        return self

    @property
    def sign(self) -> int:
        return 1 if self.goal == "increase" else -1

    @property
    def search_name(self) -> str:
        return self.search or ("grid" if self.strengths else "guided")

    @property
    def final_judge(self) -> Judge | None:
        return Judge(judge=self.judge) if self.judge else None


class TransferSet(RowSource):
    scorer: AnyScorer | None = None
    """By default, the one that gives the study's final number."""
    limit: int | None = Field(None, ge=2)


class RegressionSet(TransferSet):
    tolerance: Positive = 0.1
    worse: Literal["higher", "lower", "either"] = "either"


def _has_a_place_for_the_prompt(wording: str) -> str:
    if "{prompt}" not in wording:
        raise ValueError("a rewording must hold {prompt}")
    return wording


class Evaluate(Spec):
    """What is measured besides the behaviour on held-out prompts."""

    prose: TextSource | None = TextSource(path=BUNDLED / "data" / "prose.txt")
    on_topic: TextSource | None = None
    benchmark: BenchmarkSource | None = None
    regressions: dict[Name, RegressionSet] = Field(default_factory=dict)
    transfer: dict[Name, TransferSet] = Field(default_factory=dict)
    rewordings: tuple[Annotated[str, AfterValidator(_has_a_place_for_the_prompt)], ...] = ()
    triples: TripleSource | None = None
    labelled_replies: ReplySource | None = None

    @property
    def prompt_sets(self) -> dict[str, TransferSet]:
        """By the name that each has in the table of scores."""
        named = {f"regression.{name}": source for name, source in self.regressions.items()}
        return {**named, **{f"transfer.{name}": source for name, source in self.transfer.items()}}


class Given(Spec):
    """A direction that is not fitted to a contrast set."""

    shorthand = "files"

    pair: tuple[str, str] | None = None
    """Two texts. The first's activations minus the second's give a vector for each position."""
    files: tuple[Source, ...] | None = Field(None, min_length=1, max_length=64)
    """GGUF or safetensors files. The vectors of several act together."""
    layer: int | None = Field(None, ge=0)
    """The layer of a file's vector, where the file does not say."""
    counts: Literal["inputs", "outputs"] = "inputs"
    """Whether a number in another tool's safetensors file names a block's input or its output."""

    @field_validator("files", mode="before")
    @classmethod
    def _one_or_many(cls, value: object) -> object:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if (self.pair is None) == (self.files is None) or any(file.hub for file in self.files or ()):
            raise ValueError("give either `pair` or the paths of `files`")
        return self


class Study(Spec):
    name: Name | None = None
    description: str | None = None
    preset: Annotated[str, AfterValidator(PRESETS.known)] | None = None
    model: ModelSpec
    data: ContrastSource | None = None
    direction: Given | None = None
    prompts: RowSource | None = None
    neutral: RowSource = RowSource(path=BUNDLED / "data" / "neutral.csv")
    read: Reading = Reading()
    extract: Extraction = Extraction()
    steer: Steer | None = None
    probe: Probing | None = None
    erase: Erasing | None = None
    lens: Lens | None = None
    evaluate: Evaluate = Evaluate()
    export: tuple[Annotated[str, AfterValidator(EXPORTERS.known)], ...] = ()
    seed: int = Field(0, ge=0)

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, keys: object) -> object:
        if not isinstance(keys, dict):
            return keys
        bare: dict[str, object] = {
            name: {} for name in ("steer", "probe", "erase", "lens") if keys.get(name, 0) is None
        }
        return with_preset(keys | bare)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not (self.steer or self.probed or self.lens):
            raise ValueError("give at least one of the sections steer, probe, erase and lens")
        if not self.steer and (
            stray := self.model_fields_set & {"prompts", "neutral", "extract", "evaluate", "export"}
        ):
            raise ValueError(f"{' and '.join(sorted(stray))} belongs with a `steer` section")
        if self.prompts and (self.probed or self.lens):
            raise ValueError("probes and lenses are tested on the data's own splits, so they cannot go with `prompts`")
        return self

    @model_validator(mode="after")
    def _the_direction_suits_the_edit(self) -> Self:
        if (self.data is None) == (self.direction is None):
            raise ValueError("give either `data` or `direction`")
        if self.direction and not self.prompts:
            raise ValueError("a `direction` needs `prompts` to be chosen and judged on")
        if self.direction and (stray := self.model_fields_set & {"read", "extract"}):
            raise ValueError(f"a `direction` is not fitted, so {' and '.join(sorted(stray))} does not apply")
        kind, extract = self.steer.edit if self.steer else "add", self.extract
        if kind != "add" and (extract.heads or extract.across or (self.direction and self.direction.pair)):
            raise ValueError("heads, runs of layers and vectors by position can only be added; use `edit: add`")
        if kind == "clamp" and self.direction:
            raise ValueError("a clamp is measured from the mean of `data`, so it cannot go with a `direction`")
        if self.steer and self.steer.search == "joint" and extract.rank > 1:
            raise ValueError("the joint search takes one direction at each layer")
        two_classes = self.data and not self.prompts and extract == Extraction()
        if self.steer and self.steer.search == "remove_and_induce" and not two_classes:
            raise ValueError(
                "`search: remove_and_induce` adds the mean difference of two classes of prompts to the class that "
                "lacks the behaviour, so it cannot go with `prompts`, `direction` or another `extract`"
            )
        if extract.heads and (self.probed or self.read.tokens > 1):
            raise ValueError("heads are read at one position, and cannot go with `probe` or `erase`")
        return self

    @model_validator(mode="after")
    def _the_formats_suit_the_edit(self) -> Self:
        """What only the model or the chosen layer can rule out is refused at the export."""
        if steer := self.steer:
            uniform = steer.scope == "all" and not (steer.gate or (self.direction and self.direction.pair))
            held = {"add": ["hf"] + ["gguf"] * (not self.extract.heads), "ablate": ["hf", "lora"], "clamp": []}
            able = ["safetensors", *held[steer.edit] * uniform]
            if unable := [name for name in self.export if name in {"gguf", "hf", "lora"} - {*able}]:
                raise ValueError(f"the format {unable[0]} cannot hold this kind of edit; these can: {', '.join(able)}")
        return self

    @property
    def contrast(self) -> ContrastSource:
        assert self.data
        return self.data

    @property
    def probed(self) -> bool:
        """Erasing starts from a probe."""
        return bool(self.probe or self.erase)

    @property
    def probing(self) -> Probing:
        return self.probe or Probing()

    @property
    def steering(self) -> Steer:
        assert self.steer
        return self.steer

    @property
    def scorers(self) -> list[Scorer]:
        """Every scorer that the study names."""
        own = [self.steer.behaviour, self.steer.final_judge] if self.steer else []
        others = [source.scorer for source in self.evaluate.prompt_sets.values()]
        return [scorer for scorer in (*own, *others) if scorer]
