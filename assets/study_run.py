"""One run of a study in a home: its graph, its runner, and what it has registered."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from trimtab.core.artifact import Artifact, Tested
from trimtab.core.hashing import digest
from trimtab.core.store import Store
from trimtab.evaluate.stored_report import DataSummary, StoredReport
from trimtab.graph.asset import Asset
from trimtab.graph.runner import Run
from trimtab.graph.study_graph import StudyGraph
from trimtab.resources.run_resources import RunResources
from trimtab.stages.sets import RowSet
from trimtab.study.loading import StudyFile
from trimtab.study.sources import data_names, files_digest


class StudyRun(Run):
    """A run that knows its study's file and home."""

    def __init__(
        self,
        file: StudyFile,
        graph: StudyGraph,
        resources: RunResources,
        *,
        frozen: Mapping[str, Artifact] | None = None,
        without: Collection[Asset] = (),
    ) -> None:
        super().__init__(graph, resources.ctx.for_study(file.name), frozen=frozen, without=without)
        self.file = file
        self.study = file.study
        self.resources = resources
        self.data_names = data_names(file)
        """The files' hashes are taken before the files are read, so that a change meanwhile is noticed later."""
        self.files_digest = files_digest(file, self.data_names)
        self.uris: dict[Asset, dict[str, str]] = {}
        """For each asset that has been registered in MLflow, its directions' URIs by name."""
        self.was_warned = False
        """Whether it has been said, or found needless to say, that there are too few held-out groups."""
        if graph.retest and not frozen:  # A night or a replay is no try, and makes no result.
            self.ctx.as_logged = self._as_retested
            self.data_names = self._names_of_the_original()

    def _as_retested(self, tested: Tested) -> Tested:
        """Each model and each edit of it is a try of its own, or a choice could be retested until it passed."""
        assert self.graph.retest
        fingerprint = self.verified(self.graph.shared.model).fingerprint
        if standing := self.graph.shared.standing_edit:
            fingerprint = digest([fingerprint, self.verified(standing).result.identity])
        if fingerprint == self.verified(self.graph.retest.original).result.model_fingerprint:
            return tested
        return replace(tested, what=f"retested {tested.what}", identity=digest([tested.identity, fingerprint]))

    def _names_of_the_original(self) -> dict[str, list[str]]:
        """The data and the model of the retested result, so that `audit --dependents` finds the retest by them too."""
        retest = self.study.retest
        assert retest and retest.report
        sources = self.resources.home.history(retest.study).sources_of(retest.report)
        return {"original_model" if key == "model" else key: names for key, names in sources.items()}

    @property
    def data_sets(self) -> tuple[RowSet | None, RowSet | None]:
        """The contrast set and the prompts, as far as the study has them."""
        return self.available(self.graph.shared.contrast_set), self.available(self.graph.shared.prompt_set)

    @property
    def data_summary(self) -> DataSummary | None:
        """One fingerprint for the study's data, and the size of each split. A study may have yet to write its data."""
        contrast, prompts = self.data_sets
        judged = prompts or contrast
        if judged is None:
            return None
        fingerprints = [rows.result.fingerprint for rows in (contrast, prompts) if rows]
        fingerprint = digest(fingerprints) if len(fingerprints) > 1 else fingerprints[0]
        train_rows = contrast.result.rows["train"] if contrast else 0
        return DataSummary(fingerprint=fingerprint, rows=judged.result.rows | {"train": train_rows})


def stored_artifacts(store: Store, graph: StudyGraph, report: StoredReport) -> dict[str, Artifact]:
    """The artifacts that a report was made from, by the name of their asset."""
    references = {asset: report.reference_to(name) for name, asset in graph.assets.items()}
    return {asset.name: store.open(asset.gives, found) for asset, found in references.items() if found}
