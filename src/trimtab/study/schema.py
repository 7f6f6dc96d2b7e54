"""The keys of a study file, and the rules that hold between its sections."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.spec import Name, Spec, named
from trimtab.data.spec import ContrastSource, RowSource
from trimtab.export import Export
from trimtab.kinds.monitor.spec import Monitoring, Screening
from trimtab.kinds.neurons.spec import Features, Injection, Neurons, NeuronSet
from trimtab.kinds.probe.spec import Erasing, Lens, Probing
from trimtab.kinds.steer.persona_spec import Persona
from trimtab.kinds.steer.spec import DirectionSource, Evaluate, Steer
from trimtab.methods.forms import Extraction
from trimtab.methods.scorers import Scorer, TextScorer
from trimtab.model.spec import ModelSpec, Reading
from trimtab.study.presets import PRESETS, with_preset

_ON_DATA = ("steer", "probe", "erase", "lens", "monitor", "features")
_ON_PROMPTS = {"neurons": "generic.csv", "neuron_set": "neutral.csv", "injection": "concepts.txt"}
"""The sections that need no contrast set, each with its usual prompts."""
_MOST_CANDIDATES = 100_000


class Study(Spec):
    """A trimtab study. Paths are relative to its file, and an unknown key is an error."""

    model: ModelSpec
    data: ContrastSource | None = None
    """What directions are fitted on, and usually chosen and judged on too."""
    persona: Persona | None = None
    """In place of `data`: have the contrast set written, from a trait."""
    direction: DirectionSource | None = None
    """In place of `data`: a pair of texts, a neuron, or files of vectors. It needs `prompts`."""
    prompts: RowSource | None = None
    """Prompts to choose and judge on, split in half. `data` is then all training rows."""
    neutral: RowSource = RowSource(path=BUNDLED_DATA / "neutral.csv")
    """Prompts that KL is measured on, split in half. By default, 200 bundled ones."""
    preset: Annotated[str, named(PRESETS)] | None = None
    """The defaults of a published method."""
    read: Reading = Reading()
    extract: Extraction = Extraction()
    steer: Steer | None = None
    evaluate: Evaluate = Evaluate()
    screen: Screening | None = None
    export: tuple[Export, ...] = ()
    """Formats to write the edit in, with each run."""
    probe: Probing | None = None
    erase: Erasing | None = None
    lens: Lens | None = None
    monitor: Monitoring | None = None
    features: Features | None = None
    neurons: Neurons | None = None
    neuron_set: NeuronSet | None = None
    injection: Injection | None = None
    name: Name | None = None
    """In Dagster and MLflow. By default the file's stem. If another file holds the name, it gets a suffix."""
    description: str | None = None
    """A line for the report."""
    seed: int = Field(0, ge=0)
    """For placebos, permutations, resampled groups and the joint search."""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, keys: object) -> object:
        if not isinstance(keys, dict):
            return keys
        bare: dict[str, object] = {name: {} for name in (*_ON_DATA, *_ON_PROMPTS) if keys.get(name, 0) is None}
        usual = next(({"prompts": str(BUNDLED_DATA / file)} for name, file in _ON_PROMPTS.items() if name in keys), {})
        return with_preset(usual | keys | bare)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        origins = [name for name in ("data", "persona", "direction") if getattr(self, name)]
        if not (sections := self.sections):
            raise ValueError(f"give at least one of the sections {', '.join([*_ON_DATA, *_ON_PROMPTS])}")
        if alone := [name for name in sections if name in _ON_PROMPTS]:
            if others := [name for name in (*origins, *sections) if name != alone[0]] or ["null prompts"] * (
                not self.prompts
            ):
                raise ValueError(f"`{alone[0]}` is a study of its own, on `prompts`, and cannot go with {others[0]}")
        elif len(origins) != 1:
            raise ValueError("give either `data`, `persona` or `direction`")
        elif self.prompts and sections != ["steer"]:
            raise ValueError("only `steer` can go with `prompts`: the others are tested on the data's own splits")
        steering = {"neutral", "extract", "evaluate", "export", "screen"}
        if not self.steer and (stray := self.model_fields_set & steering):
            raise ValueError(f"{' and '.join(sorted(stray))} belongs with a `steer` section")
        if self.features and "extract" in self.model_fields_set:
            raise ValueError("the directions are the dictionary's features, so `extract` does not apply")
        if self.monitor and not isinstance(self.monitor.cascade, TextScorer | None):
            raise ValueError("`monitor.cascade` must score text: a judge, a classifier, phrases or a regex")
        return self

    def refuse_too_many_candidates(self, layers: int) -> None:
        count = layers * self.read.tokens * len(self.steering.strengths or range(5))
        if count > _MOST_CANDIDATES:
            raise ValueError(
                f"its layers, positions and strengths make {count:,} candidates; the limit is {_MOST_CANDIDATES:,}"
            )

    @model_validator(mode="after")
    def _the_direction_suits_the_edit(self) -> Self:
        if self.steer and self.steer.layers:
            self.refuse_too_many_candidates(len(self.steer.layers))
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
            if unable := [one.format for one in self.export if one.format in {"gguf", "hf", "lora"} - {*able}]:
                raise ValueError(f"the format {unable[0]} cannot hold this kind of edit; these can: {', '.join(able)}")
        return self

    @property
    def contrast(self) -> ContrastSource:
        assert self.data
        return self.data

    @property
    def balanced(self) -> bool:
        return bool(self.data and self.data.balance)

    @property
    def shifted(self) -> dict[str, ContrastSource]:
        """A monitor and a dictionary's probes are each tested on all of them."""
        return (self.monitor.shifted if self.monitor else {}) | (self.features.shifted if self.features else {})

    @property
    def has_contrast(self) -> bool:
        return bool(self.data or self.persona)

    @property
    def sections(self) -> list[str]:
        return [name for name in (*_ON_DATA, *_ON_PROMPTS) if getattr(self, name)]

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
        own: list[Scorer | None] = [self.steer.behaviour, self.steer.final_judge] if self.steer else []
        others = [source.scorer for source in self.evaluate.prompt_sets.values()]
        own += [self.monitor.cascade if self.monitor else None, self.persona.scorer if self.persona else None]
        return [scorer for scorer in (*own, *others) if scorer]
