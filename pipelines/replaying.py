"""Recompute a stored result from its stored rows and settings, with nothing cached, and compare."""

import tempfile
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from trimtab.assets.reporting import graph_of
from trimtab.assets.study_run import StudyRun, stored_artifacts
from trimtab.core.artifact import Reference
from trimtab.core.errors import BadInput, Problem
from trimtab.core.files import Record
from trimtab.core.progress import Listener
from trimtab.core.storage import Storage
from trimtab.core.store import Store
from trimtab.graph.asset import assets_behind
from trimtab.graph.replay import AT_HALF_PRECISION, IN_FLOAT32, Comparison, Replay, compared
from trimtab.report.writing import Report
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.stages.model import Model
from trimtab.stats.rules import RULES
from trimtab.study.thinking import with_replies_that_fit


class _OtherModel(BadInput):
    """The model's files are not those of the result, which no difference in the rules explains."""


def _comparisons(run: StudyRun, report: Report, stored: Mapping[str, Any]) -> Iterator[Comparison]:
    model, stored_model = run.build(run.graph.shared.model), stored["model"]
    if model.fingerprint != stored_model.fingerprint:
        raise _OtherModel(f"The files of {run.study.model.id} are not those that the result was made with.")
    tolerances = IN_FLOAT32 if model.result.dtype == stored_model.result.dtype == "float32" else AT_HALF_PRECISION

    def again(argument: Any) -> Any:
        run.build_all(*assets_behind(argument))
        return run.value(argument)

    replay = Replay(run.ctx, tolerances, again, stored, is_of_a_retest=run.graph.retest is not None)
    for kind, section in run.graph.sections.items():
        yield from section.replay(replay)
        before = replay.stored(section.verdict).result
        after = report.under_its_rules(before, again(section.verdict).result)
        if before.figure is not None or after.figure is not None:
            yield compared(f"The headline figure of `{kind.key}`", before.figure, after.figure, tolerances.behaviour)
        statement = f"The verdict of `{kind.key}` was {before.outcome} and is {after.outcome}."
        yield Comparison(kind.key, before.outcome, after.outcome, before.outcome == after.outcome, statement)


def _how_the_rules_differ(rules: str) -> str:
    return (
        f"The result was judged under the rules of trimtab {rules}, and the replay measures as {RULES} does, so this "
        f"need not be a fault in the result. To repeat it exactly, replay it with trimtab {rules}."
    )


def _explained(comparisons: Iterator[Comparison], rules: str) -> Iterator[Comparison]:
    """Wherever a result of earlier rules is not reproduced, say that the rules differ."""
    if rules == RULES:
        yield from comparisons
        return
    try:
        for one in comparisons:
            yield one if one.passed else replace(one, statement=f"{one.statement} {_how_the_rules_differ(rules)}")
    except _OtherModel:
        raise
    except Problem as problem:
        raise type(problem)(f"{problem}\n{_how_the_rules_differ(rules)}") from None


def replay(home: Home, storage: Storage, result: Reference, watcher: Listener | None) -> list[Record]:
    """What a section has frozen stays frozen, since at half precision a near tie can fall either way."""
    is_from_a_bundle = storage != home.store.storage
    with tempfile.TemporaryDirectory(dir=home.root, prefix=".replay") as scratch:
        source = Store(Path(scratch, "stored"), storage)
        report = source.open(Report, result)
        file = report.study_file if is_from_a_bundle else home.names.as_evaluated(report)
        if is_from_a_bundle and any(word in file.settings for word in ("trust_remote_code", "endpoint")):
            raise BadInput(
                "This bundle's study runs a model's own code or calls a judge's endpoint, which a bundle may not ask "
                "of you. Read its study file in the report, and run that yourself."
            )
        file = with_replies_that_fit(file)
        graph = graph_of(file.study)
        stored = stored_artifacts(source, graph, report)
        data = [asset for asset in graph.assets.values() if asset.source and not issubclass(asset.gives, Model)]
        data += [asset for asset in graph.assets.values() if not asset.replayed]
        frozen = {asset.name: stored[asset.name] for asset in (*data, *graph.frozen) if asset.name in stored}
        if watcher:
            watcher("Computing the result again, with nothing from the cache", 0, 0)
        with RunResources.open(home, f"replay-{uuid.uuid4()}") as admitted:
            resources = RunResources.at(Home(Path(scratch)))
            resources.ctx.admit, resources.ctx.progress.listener = admitted.ctx.admit, watcher
            comparisons = _comparisons(StudyRun(file, graph, resources, frozen=frozen), report, stored)
            return list(map(asdict, _explained(comparisons, report.rules)))
