"""One run of a study in a home: its graph, its runner, and what it has registered."""

from collections.abc import Collection, Mapping

from trimtab.core.artifact import Artifact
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
