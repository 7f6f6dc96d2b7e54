"""One nightly evaluation of a study's accepted result, on today's model, data and judges."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

from trimtab.assets.reporting import graph_of
from trimtab.assets.study_run import StudyRun, stored_artifacts
from trimtab.audit.changes import STUDY_FILE, as_run_for, changed_data, changed_settings
from trimtab.audit.lineage import Lineage
from trimtab.core.artifact import FACTS, Artifact
from trimtab.core.errors import BadInput
from trimtab.evaluate.canary import Canary, drift, logprob_tolerance
from trimtab.evaluate.nights import Changes, Tracking, model_changes, unmet_criteria, worse_figures
from trimtab.graph.asset import Asset
from trimtab.graph.kind import KindAssets
from trimtab.graph.runner import Run
from trimtab.report.writing import Report
from trimtab.resources.naming import is_there
from trimtab.resources.run_resources import RunResources
from trimtab.stages.activations import Activations
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, subjects
from trimtab.stats.verdict import Outcome, TrackedMetric, Verdict
from trimtab.study.accepted import on_todays_inputs
from trimtab.study.loading import StudyFile
from trimtab.study.regrouping import keeping_near_copies, predates_near_copies
from trimtab.study.thinking import with_replies_that_fit

Artifacts = Mapping[str, Artifact]
Aspect = Literal["effect", "damage", "drift", "leaks"]


def _besides_the_model(canary: Artifact) -> dict[str, object]:
    models = {name for name, one in canary.record["inputs"].items() if one["stage"] == "model"}
    return {name: value for name, value in canary.record["arguments"].items() if name not in models}


class _Measured(NamedTuple):
    canary: Canary
    arguments: dict[str, object]
    """All that it was made from, besides the model."""


def _measured_afresh(run: Run, canary: Asset, inputs: Artifacts, model: Model) -> _Measured:
    """A canary made from these artifacts and today's model, with nothing taken from the cache."""
    given = {name: one for name, one in inputs.items() if name != canary.name and not isinstance(one, Activations)}
    fresh = Run(run.graph, run.ctx, frozen=given | {run.graph.shared.model.name: model})
    with run.ctx.uncached():  # The artifact's files are gone once this block ends.
        artifact = fresh.build_all(canary)[canary.name]
        return _Measured(artifact.result, _besides_the_model(artifact))


def _content(artifact: Artifact) -> tuple[object, dict[str, str]]:
    """What an artifact holds. Its result is compared by value, since releases write its keys in other orders."""
    return artifact.result, {name: sha for name, sha in artifact.files.items() if name != FACTS}


def _aspect_of(metric: TrackedMetric) -> Aspect:
    return "effect" if metric.is_effect else "damage"


class NightlyEvaluation:
    """Evaluates an accepted result again. It keeps what it has found, so a run that breaks off can still tell that."""

    def __init__(self, resources: RunResources, study: str, reference: str) -> None:
        self._resources, self._study, self._reference = resources, study, reference
        self.changes = Changes()
        self.failures: list[str] = []
        self.by_aspect: dict[Aspect, list[str]] = {}
        """The failures of each aspect that has been examined."""
        self.is_finished = False
        self.verdicts: dict[str, Artifact] = {}
        """By the noun for what each is about, such as "edit"."""
        self.outcomes: list[Outcome] = []
        """The outcome of each verdict under the rules that the result was accepted under."""

    def _record(self, aspect: Aspect, failures: Iterable[str]) -> None:
        found = list(failures)
        self.by_aspect.setdefault(aspect, []).extend(found)
        self.failures += found

    def _compare_figures(self, accepted: Tracking, today: Tracking) -> None:
        for metric in today.tracked().values():
            self._record(_aspect_of(metric), [])
        for metric, sentence in worse_figures(accepted, today):
            self._record(_aspect_of(metric), [sentence])

    def compare(self, accepted: Verdict, today: Verdict) -> None:
        """Record the tracked figures that are significantly worse, and the criteria that are no longer met."""
        self._compare_figures(accepted, today)
        self.failures += unmet_criteria(accepted, today)

    def _study_file(self, accepted: Report) -> StudyFile:
        """The accepted study, on the inputs that its file names today."""
        home = self._resources.home
        self.changes.settings = [STUDY_FILE]  # This stands if the file cannot be read.
        reference = home.names.holder(self._study) or self._reference
        if not is_there(reference) and is_there(self._reference):  # The definitions have found where it moved to.
            reference = home.claim(self._study, home.names.load(self._reference)).reference
        today = as_run_for(accepted, home.names.read(self._study, reference))
        self.changes.settings = changed_settings(accepted, today)
        file = accepted.study_file_at(today.path)
        file = replace(file, study=on_todays_inputs(file.study, today.study))
        self.changes.files = changed_data(home.history(self._study), accepted, file)
        return with_replies_that_fit(file)

    def _refuse_leaks(self, run: Run, accepted: Report, before: Artifacts, verdicts: list[Asset]) -> None:
        """Refuse rows that have become held out since the accepted result was fitted or chosen on them."""
        lineage = Lineage.of(run.ctx.store.storage, [accepted.reference], hashing=False)
        fitted_on = {
            text for split in lineage.fitted_splits(accepted.reference) for text in subjects(lineage.rows(split))
        }
        for asset in run.upstream(*verdicts):
            earlier = before.get(asset.name)
            if not isinstance(earlier, HeldoutSplit):
                continue
            used = fitted_on
            if asset.apart_from is not None:
                used = {text for other in asset.apart_from for text in getattr(before[other.name], "subjects", ())}
            newly_held_out = run.build_all(asset)[asset.name].subjects - earlier.subjects
            leaked = newly_held_out & used
            if leaked:
                self.changes.evaluated.append(asset.label or "the held-out rows")
                cause = f"{len(leaked)} prompts that are now held out were used to fit or choose it."
                self.by_aspect["leaks"] = [cause]
                raise BadInput(cause)
        self.by_aspect["leaks"] = []

    def _note_changes(self, run: Run, sections: list[KindAssets], before: Artifacts, after: Artifacts) -> None:
        both = [asset for name, asset in run.graph.assets.items() if name in before and name in after]
        for asset in both:
            if asset.label and _content(before[asset.name]) != _content(after[asset.name]):
                self.changes.evaluated.append(asset.label)
        accepted = {asset: before[asset.name] for asset in both}
        today = {asset: after[asset.name] for asset in both}
        for section in sections:
            self.changes.evaluated += section.changes(accepted, today)
        self.changes.complete = True

    def _check_for_drift(self, run: Run, canary: Asset, before: Artifacts, after: Artifacts) -> None:
        """Measure the canary again, and compare it with the oldest one that it should equal.

        That is the accepted result's own while the weights and the judge are the same, so that a new library or a new
        trimtab cannot move the figures unseen. Otherwise it is today's, which the cache may have held for a while.
        """
        old_model, model = before["model"], after["model"]
        assert isinstance(old_model, Model) and isinstance(model, Model)
        is_tokenized_alike = isinstance(old_model.result.engine, str)  # The first releases tokenized a reply by itself.
        if canary.name in before and old_model.fingerprint == model.fingerprint and is_tokenized_alike:
            fresh = _measured_afresh(run, canary, before, model)
            if fresh.arguments == _besides_the_model(before[canary.name]):
                tolerance = logprob_tolerance(old_model, model)
                self._record("drift", drift(before[canary.name].result, fresh.canary, tolerance))
                return
        fresh = _measured_afresh(run, canary, after, model)
        self._record("drift", drift(after[canary.name].result, fresh.canary, logprob_tolerance(model)))

    def evaluate(self, accepted: Report) -> None:
        """Evaluate the report's frozen choices. Whatever makes that impossible is raised."""
        file = self._study_file(accepted)
        keeps_old_splits = predates_near_copies(self._resources.home.store, accepted)
        if keeps_old_splits:
            file = replace(file, study=keeping_near_copies(file.study))
        graph = graph_of(file.study)
        before = stored_artifacts(self._resources.home.store, graph, accepted)
        frozen = {asset.name: before[asset.name] for asset in graph.frozen if asset.name in before}
        if keeps_old_splits and file.study.written_contrast:  # It has no source to set `near_copies` on.
            frozen["contrast_set"] = before["contrast_set"]
        run = StudyRun(file, graph, self._resources, frozen=frozen)

        model = run.build(graph.shared.model)
        old_model = before["model"]
        assert isinstance(old_model, Model)
        self.changes.model += model_changes(old_model, model)
        if not model.is_shaped_like(old_model):
            raise BadInput("The model has another depth or width, so the direction no longer fits it.")

        sections = [declared for kind, declared in graph.sections.items() if accepted.sections[kind.key].watched]
        verdicts = [section.verdict for section in sections]
        self._refuse_leaks(run, accepted, before, verdicts)
        canaries = [section.canary for section in sections if section.canary]
        shown = [asset for section in sections for asset in section.shown if asset.name in before]
        tracking = [asset for asset in shown if isinstance(before[asset.name].result, Tracking)]
        after = run.build_all(graph.shared.model, *verdicts, *canaries, *tracking)
        self._note_changes(run, sections, before, after)
        for section in sections:
            tested = frozen[section.frozen[0].name].as_tested()
            assert tested
            self.verdicts[tested.what] = after[section.verdict.name]
            stored = before[section.verdict.name].result
            today = accepted.under_its_rules(stored, after[section.verdict.name].result)
            self.outcomes.append(today.outcome)
            self.compare(stored, today)
            if section.canary:
                self._check_for_drift(run, section.canary, before, after)
        for asset in tracking:
            self._compare_figures(before[asset.name].result, after[asset.name].result)
        self.is_finished = True
