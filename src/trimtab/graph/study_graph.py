"""The whole graph of one study, put together from its sections."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from trimtab.core.errors import BadInput
from trimtab.graph.asset import Asset, assets_behind, with_upstream
from trimtab.graph.call import Call
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.needs import StudySettings, combined
from trimtab.graph.original import Original
from trimtab.graph.recorded import RecordedAssets
from trimtab.graph.shared import SharedAssets


@dataclass(frozen=True)
class RetestAssets:
    """What the graph of a retest has that other graphs lack."""

    original: Asset[Original]
    taken: Sequence[Asset]
    """The assets that are taken from the original result."""
    compared: Asset
    """This model's result beside the original's."""
    shape_rule: Call[None]
    """The precondition that the model has the original's shape."""


@dataclass
class StudyGraph:
    shared: SharedAssets
    sections: dict[StudyKind, KindAssets]
    assets: dict[str, Asset]
    """By name, each after those that it is made from."""
    retest: RetestAssets | None = None

    @classmethod
    def of(cls, study: StudySettings, kinds: Sequence[StudyKind]) -> "StudyGraph":
        """The graph of a study, whose sections are among these kinds."""
        specs = {kind: spec for kind in kinds if (spec := getattr(study, kind.key, None))}
        shared_assets = RecordedAssets if study.recording else SharedAssets
        shared = shared_assets(study, combined([kind.needs(spec, study) for kind, spec in specs.items()]))
        for kind in specs:
            shared.section(kind)
        if written := study.written_contrast:
            for scorer in written.scorers:
                shared.uses_scorer(scorer)
        return cls.of_sections(shared, {kind: shared.sections[kind] for kind in kinds if kind in shared.sections})

    @classmethod
    def of_sections(cls, shared: SharedAssets, sections: dict[StudyKind, KindAssets]) -> "StudyGraph":
        """The graph of these sections, whose assets have been declared."""
        graph = cls(shared, sections, {})
        graph.add(shared.in_every_study())
        for section in graph.sections.values():
            own = [section.verdict, *section.frozen, *section.parts, *section.others, section.canary, section.scores]
            direction = [section.direction.asset, section.direction.name] if section.direction else []
            graph.add(assets_behind([*own, *direction, section.page]))
        return graph

    def add(self, assets: Iterable[Asset]) -> None:
        """Add assets, with all that they and their checks are made from."""
        for asset in with_upstream(assets):
            if asset.name not in self.assets:
                self.assets[asset.name] = asset
                self.add(assets_behind([*(contract.check for contract in asset.contracts), *asset.preconditions]))
            elif self.assets[asset.name] is not asset:
                raise BadInput(f"Two of the study's sections have an asset called {asset.name}. Rename one of them.")

    @property
    def ends(self) -> list[Asset]:
        """The verdicts, and the assets that nothing else is made from."""
        used = {upstream for asset in self.assets.values() for upstream in asset.inputs}
        verdicts = [section.verdict for section in self.sections.values()]
        return [asset for asset in self.assets.values() if asset in verdicts or asset not in used]

    @property
    def _writing_the_contrast_set(self) -> list[Asset]:
        """The assets that write the contrast set, in a study that does not read it from `data`."""
        rows = self.shared.contrast_set
        return [asset for asset in with_upstream(rows.inputs if rows else []) if asset is not self.shared.model]

    @property
    def frozen(self) -> list[Asset]:
        """The assets that nights and replays take as they were accepted."""
        of_sections = [asset for section in self.sections.values() for asset in section.frozen]
        if self.retest:
            return [*of_sections, self.retest.original, *self.retest.taken]
        return [*of_sections, *self._writing_the_contrast_set]

    @property
    def shown(self) -> list[Asset]:
        """The assets whose results the report's templates get."""
        of_sections = [asset for section in self.sections.values() for asset in section.parts]
        if self.retest:
            return [*of_sections, self.retest.compared]
        return [*of_sections, *self._writing_the_contrast_set]
