"""The assets that a study's sections share: the model, the data, its splits and their activations."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Protocol

from trimtab.core.errors import BadInput
from trimtab.data.spec import NO_TRAIN, TRAIN_ONLY, Shares
from trimtab.data.splitting import SPLITS
from trimtab.data_contracts.rows import apart_contract, context_contract, rows_contract, side_contract
from trimtab.data_contracts.tensors import activations_contract
from trimtab.data_contracts.validation import Validation
from trimtab.graph import sources
from trimtab.graph.asset import PART, Asset, fields
from trimtab.graph.call import Call, call
from trimtab.graph.needs import DataNeeds, StudySettings
from trimtab.graph.standing_edit import STANDING_EDIT, StandingEdit, read_standing_edit
from trimtab.graph.step_names import READING, SPLITTING, recording_activations
from trimtab.methods.scorers import Scorer
from trimtab.model.spec import Reading
from trimtab.stages import sets
from trimtab.stages.activations import Activations, Capture, cache_activations, cache_some_activations, capture_for
from trimtab.stages.architecture import architecture
from trimtab.stages.fitted_rows import WithFittedRows, fitted_rows
from trimtab.stages.lengths import lengths
from trimtab.stages.model import Model, described_model
from trimtab.stages.scorer_models import require_usable_scorer
from trimtab.stages.sets import HeldoutSplit, RowSet, SelectSplit, SideSets, TrainSplit

JUDGED_SPLITS = ("select", "heldout")
_ACTIVATION_FIELDS = fields("examples", "layers", "pool", "tokens_read", "rendered")


class Buildable(Protocol):
    """What `SharedAssets.section` needs of a kind of study."""

    @property
    def key(self) -> str: ...
    @property
    def spec(self) -> type[Any]: ...
    @property
    def build(self) -> Callable[[Any, "SharedAssets"], Any]: ...


class SharedAssets:
    """What a kind of study builds on. Each asset is declared when it is first asked for."""

    def __init__(self, study: StudySettings, needs: DataNeeds) -> None:
        self.study = study
        self.needs = needs
        self.seed = study.seed
        self.sections: dict[Buildable, Any] = {}
        """The assets of each section that has been built."""
        self.scorers: list[Scorer] = []
        self.imported: list[Asset[WithFittedRows]] = []
        """Files that a section imports. The rows that they were fitted on are kept out of the held-out prompts."""
        self._also_fitted_on: list[Asset[RowSet]] = []

    def section(self, kind: Buildable) -> Any:
        """Another section's assets, for a kind that builds on it. If the study lacks that section, it is added."""
        if kind not in self.sections:
            spec = getattr(self.study, kind.key) or kind.spec()
            self.sections[kind] = kind.build(spec, self)
        return self.sections[kind]

    def uses_scorer(self, scorer: Scorer) -> None:
        """Say that a section scores with this, so that `check` tries it and `audit --dependents` knows its models."""
        self.scorers.append(scorer)
        self.model.require(require_usable_scorer, self.model, scorer)

    def fits_on(self, rows: Asset[RowSet]) -> None:
        """Say that a section fits or chooses on another data set, whose prompts the side sets must then avoid."""
        self._also_fitted_on.append(rows)

    def takes_as_data(self, rows: Asset[RowSet]) -> None:
        """In a study with no data of its own, have the splits cut from a section's rows. Say so before using any."""
        self.contrast_set = rows

    def fitted_rows(self, *others: Asset[SelectSplit]) -> Call[WithFittedRows]:
        """The rows that a choice rests on: the train and select splits, these others, and those of imported files."""
        train = [self.train] if self.contrast_set else []
        return call(fitted_rows, [*train, self.select, *others], self.imported)

    def fit_the_model(self, rows: Asset[RowSet] | Asset[SideSets], reply_tokens: int) -> Call[Validation]:
        """The contract that every row, with a generated reply of this length, fits the model's context."""
        counted = call(lengths, self.model, rows, reply_tokens, self.needs.request)
        return call(context_contract, counted, call(sources.context_length, self.model))

    @cached_property
    def model(self) -> Asset[Model]:
        spec = self.study.model
        about = "The model's files, fingerprinted, and the device and precision that it runs at."
        model = Asset(
            "model",
            call(described_model, spec),
            about,
            doing="Finding the model's files",
            source=True,
            gpu=True,
            reads=["model"],
        )
        model.also_show(sources.describe_model, spec, model)
        model.require(architecture, model)
        if self.needs.generates or self.study.prompts or self.study.written_contrast:
            model.require(sources.require_generation, spec, model)
        return model

    @cached_property
    def standing_edit(self) -> Asset[StandingEdit] | None:
        """The edit that a retest puts on the model. Such a retest keeps the sections whose verdict is given this."""
        if not (self.study.retest and self.study.retest.edit):
            return None
        read = call(read_standing_edit, self.study.retest.edit, self.model)
        about = "Another study's frozen edit, which the model has while it is evaluated."
        return Asset(
            STANDING_EDIT,
            read,
            about,
            doing="Reading the edit that the model is tested with",
            source=True,
            show=fields("study"),
        )

    @cached_property
    def contrast_set(self) -> Asset[RowSet] | None:
        """The rows of `data`, or those that the study writes in its place. A study on `prompts` may have none."""
        study, needs = self.study, self.needs
        written = study.written_contrast
        if not (study.data or written):
            return None
        if study.prompts:
            shares, splits = TRAIN_ONLY, ["train"]
        elif needs.train_split:
            shares, splits = Shares(), list(SPLITS)
        else:
            shares, splits = NO_TRAIN, list(JUDGED_SPLITS)
        source = written.source(self.model) if written else study.data
        rows = Asset(
            "contrast_set",
            call(sources.contrast_set, source, shares, needs.labels, study.read, needs.reads_replies),
            "The examples that directions are fitted on, each row assigned to a split by its group.",
            doing=READING,
            source=True,
            reads=["data"],
            show=sources.preview,
        )
        rows.contract(
            "contrast_is_sound",
            "No empty text, leak or contradiction, and both classes and enough groups in each split.",
            call(rows_contract, rows, splits),
        )
        # With `prompts`, no reply is generated to a row of the contrast set.
        reply_tokens = 0 if study.prompts else needs.reply_tokens
        rows.contract(
            "contrast_fits_the_model",
            "Every row fits the model's context, and the two sides of a pair differ in their tokens.",
            self.fit_the_model(rows, reply_tokens),
        )
        return rows

    @cached_property
    def prompt_set(self) -> Asset[RowSet] | None:
        """The rows of `prompts`, if the study has that key."""
        if not self.study.prompts:
            return None
        about = "The prompts that are chosen and judged on, where those are not a contrast set's own."
        read = call(sources.prompt_set, self.study.prompts, self.imported)
        rows = Asset("prompt_set", read, about, doing=READING, source=True, reads=["prompts"], show=sources.preview)
        rows.contract(
            "prompts_are_sound",
            "No empty text or leak, and enough groups in each split.",
            call(rows_contract, rows, JUDGED_SPLITS),
        )
        rows.contract(
            "prompts_are_not_training_rows",
            "No prompt also stands in the train split.",
            call(apart_contract, rows, self.contrast_set, self.study.prompts.near_copies == "group"),
        )
        rows.contract(
            "prompts_fit_the_model",
            "Every prompt and its reply fit the model's context.",
            self.fit_the_model(rows, self.needs.reply_tokens),
        )
        return rows

    @property
    def judged_set(self) -> Asset[RowSet]:
        """The data set that the select and held-out splits are cut from."""
        rows = self.prompt_set or self.contrast_set
        assert rows
        return rows

    @cached_property
    def side_sets(self) -> Asset[SideSets]:
        """The tables that the sections name in their `DataNeeds.side_tables`."""
        tables = dict(self.needs.side_tables or {})
        about = "What side effects and transfer are measured on: ordinary text, a benchmark, regression sets and more."
        read = call(sources.side_sets, tables)
        side = Asset("side_sets", read, about, doing=READING, source=True, show=fields("rows"), label="the side sets")
        unseen = sorted(name for name, table in tables.items() if table.must_be_unseen)
        grouped = sorted(name for name, table in tables.items() if table.needs_an_interval)
        side.contract(
            "side_sets_are_sound",
            "No empty text, and no transfer prompt that was fitted or chosen on.",
            call(side_contract, side, self.contrast_set, self.judged_set, self._also_fitted_on, unseen, grouped),
        )
        side.contract(
            "side_sets_fit_the_model",
            "Every text fits the model's context.",
            self.fit_the_model(side, self.needs.reply_tokens),
        )
        if unseen:
            side.require(sources.require_new_to_imports, side, unseen, self.imported)
        return side

    @cached_property
    def train(self) -> Asset[TrainSplit]:
        if self.contrast_set is None:
            raise BadInput("One of the study's sections is fitted on a train split, so the study needs `data`.")
        cut = call(sets.train_split, self.contrast_set, bool(self.study.data and self.study.data.balance))
        return Asset(
            "train_split", cut, "The rows that directions are fitted on.", doing=SPLITTING, show=sources.preview
        )

    @property
    def _judged_split_arguments(self) -> tuple[Asset[RowSet], bool, bool]:
        """The select and the held-out split must be cut alike."""
        source = self.study.prompts or self.study.data
        return self.judged_set, bool(source and source.balance), self.needs.prompts_of_both_classes

    @cached_property
    def select(self) -> Asset[SelectSplit]:
        cut = call(sets.select_split, *self._judged_split_arguments)
        return Asset(
            "select_split",
            cut,
            "The rows that layers and settings are chosen on.",
            doing=SPLITTING,
            show=sources.preview,
        )

    @cached_property
    def heldout(self) -> Asset[HeldoutSplit]:
        cut = call(sets.heldout_split, *self._judged_split_arguments)
        about = "The rows that only a frozen choice is evaluated on. No stage that fits or chooses may be given them."
        return Asset("heldout_split", cut, about, doing=SPLITTING, show=sources.preview, label="the held-out rows")

    def _activations(self, name: str, split: Asset, about: str, contract: str, how: Any = None) -> Asset[Activations]:
        how = how or call(capture_for, self.study.read, split, self.needs.site)
        cached = Asset(
            name,
            call(cache_activations, self.model, split, how),
            about,
            doing=recording_activations(split),
            gpu=True,
            show=_ACTIVATION_FIELDS,
        )
        cached.contract(contract, "No layer holds a NaN or an infinity.", call(activations_contract, cached))
        return cached

    @cached_property
    def activations(self) -> Asset[Activations]:
        """The activations of the train split, or in a study that has none, of the select prompts."""
        if self.contrast_set is None:
            about = "The select prompts' residual stream, which gives the unit of strength and the placebos' spread."
            whole_text = Capture(Reading(pool="text"))
            return self._activations("activations", self.select, about, "activations_are_finite", whole_text)
        about = "The train split's residual stream at every layer, pooled as the study asks."
        cached = self._activations("activations", self.train, about, "activations_are_finite")
        cached.shard(cache_some_activations, **cached.make.arguments, part=PART)
        return cached

    @cached_property
    def select_activations(self) -> Asset[Activations]:
        about = "The select split's residual stream at every layer."
        return self._activations("select_activations", self.select, about, "select_is_finite")

    @cached_property
    def heldout_activations(self) -> Asset[Activations]:
        about = "The held-out split's residual stream at every layer."
        return self._activations("heldout_activations", self.heldout, about, "heldout_is_finite")

    def in_every_study(self) -> Sequence[Asset]:
        """The assets that a study has whether or not a section uses them."""
        found: list[Asset] = [self.model, *filter(None, [self.contrast_set, self.prompt_set])]
        if self.needs.side_tables is not None:
            found.append(self.side_sets)
        if self.contrast_set:
            found.append(self.train)
        return [*found, self.select, self.heldout]
