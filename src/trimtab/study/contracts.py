"""The key `contracts` of a study, which adds the user's own Expectation Suites to its data sets."""

from collections.abc import Mapping

from trimtab.core.errors import BadInput
from trimtab.core.spec import Spec, StudyPath
from trimtab.data_contracts.user_suites import read_suite, suite_contract
from trimtab.graph.asset import Asset, fields
from trimtab.graph.call import call
from trimtab.graph.study_graph import StudyGraph
from trimtab.stages.sets import RowSet


class SuiteFile(Spec):
    """An Expectation Suite of your own, which a data set must meet."""

    shorthand = "path"

    path: StudyPath
    """A suite in Great Expectations' own JSON."""


def add_contracts(graph: StudyGraph, contracts: Mapping[str, SuiteFile]) -> None:
    """Give each named data set a blocking check, and add the source asset that reads the check's suite."""
    data_sets = {name: asset for name, asset in graph.assets.items() if issubclass(asset.gives, RowSet)}
    for name, file in contracts.items():
        if name not in data_sets:
            raise BadInput(
                f"`contracts` names {name}, which is not a data set of this study. Choose from {', '.join(data_sets)}."
            )
        suite = Asset(
            f"{name}_suite",
            call(read_suite, file.path),
            f"Your own Expectation Suite for `{name}`.",
            doing="Reading your own checks of the data",
            source=True,
            reads=[f"contracts.{name}"],
            paths=[file.path],
            show=fields("file", "suite", "expectations"),
        )
        data_sets[name].contract(
            "meets_your_suite",
            "Every expectation of the suite that the study names under `contracts`.",
            call(suite_contract, data_sets[name], suite),
        )
        graph.add([suite])
