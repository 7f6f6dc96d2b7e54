"""Store and publish the comparison of one study's results on several models."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.assets.reporting import graph_of
from trimtab.core.artifact import FACTS, Artifact
from trimtab.core.files import Record, drafted
from trimtab.evaluate.model_results import ResultOnModel
from trimtab.report.comparison import COMPARISON_PAGE, comparison
from trimtab.report.rendering import frame_hash
from trimtab.report.writing import Report
from trimtab.resources.comparisons import FOLDER, log_comparison
from trimtab.resources.home import Home
from trimtab.resources.pages import up_to_date
from trimtab.resources.run_resources import RunResources


@dataclass(frozen=True)
class Failed:
    """A model on which a study gave no result."""

    model: str
    error: str


def _verdicts_of(home: Home, report: Report, only_frozen: bool) -> dict[str, Artifact]:
    """A report's verdicts by section, each as the class that its kind declares."""
    sections = graph_of(report.study_file.study).sections
    return {
        kind.key: report.asset(home.store, section.verdict.gives, section.verdict.name)
        for kind, section in sections.items()
        if section.frozen or not only_frozen
    }


def publish_comparison(
    resources: RunResources, study: str, outcomes: Sequence[Report | Failed], *, is_of_retests: bool
) -> Record:
    """Compare these results, and give the table and where its copies are. Of retests, the original comes first."""
    home = resources.home
    models, addresses = [], []
    verdicts: list[Artifact] = []
    for outcome in outcomes:
        if isinstance(outcome, Failed):
            models.append(ResultOnModel(model=outcome.model, study=None, outcome=None, error=outcome.error))
            addresses.append("")
            continue
        own = _verdicts_of(home, outcome, only_frozen=is_of_retests)
        results = [(key, verdict.result) for key, verdict in own.items()]
        models.append(ResultOnModel.of(outcome.model_name, outcome.result.study, results))
        # The link is relative, so it works on disk, after the home has moved, and on the overview's server.
        addresses.append(f"../../{up_to_date(home, outcome).page.relative_to(home.root).as_posix()}")
        verdicts += own.values()
    compared = comparison(resources.ctx, study, models, addresses, is_of_retests, verdicts, frame_hash())
    home.history(study).add_result(compared, [], {})

    copies = home.root / FOLDER / compared.key  # People may save what they open, so they never get the stored files.
    copies.mkdir(parents=True, exist_ok=True)
    files = [compared.folder / name for name in compared.files if name != FACTS]
    for file in files:
        with drafted(copies / file.name) as draft:
            shutil.copyfile(file, draft)
    in_mlflow = log_comparison(resources.registry, compared, files)
    return compared.result.to_json() | {"report": str(copies / COMPARISON_PAGE), "mlflow": in_mlflow}
