"""The result of testing the chosen probe on held-out rows."""

from typing import Any

from pydantic import SerializerFunctionWrapHandler, model_serializer, model_validator

from trimtab.core.result import Result
from trimtab.evaluate.probe_length import LengthComparison
from trimtab.stats.intervals import Interval
from trimtab.stats.verdict import Verdict

_METRICS = ("auroc", "accuracy", "r2")


class Baseline(Result):
    """The same sort of probe, fitted on something other than the trained model's activations."""

    name: str
    score: Interval | None
    gain: Interval | None
    """How much better the probe on the model scores."""
    compression: float | None


class NonlinearScore(Result):
    """The held-out score of an MLP, at the layer where an MLP did best on the select split."""

    layer: int
    score: Interval | None


class Selectivity(Result):
    """A probe's score on the real task, less its score on a control task that only memory can solve."""

    probe: str
    task: float | None
    control: float | None
    selectivity: float | None


class Points(Result):
    """A sample of the held-out examples, for charts."""

    pca: list[list[float]]
    """Each example's first two principal components."""
    targets: list[int] | list[list[float]]
    outputs: list[list[float]]
    """The probe's predictions, if the targets are numbers."""


class SelectScore(Result):
    """The select score of the probe at one layer and position."""

    layer: int
    name: str | None = None
    """The module or array that the layer was recorded from. A language model's layers have no names."""
    position: str
    score: float


class ProbeHeadline(Result):
    """The chosen probe's held-out score, and every probe's select score.

    In JSON the scores are named for their metric, such as `auroc` and `select_auroc`.
    """

    layer: int
    name: str | None = None
    metric: str
    score: Interval | None
    p: float
    layers: list[SelectScore]

    @model_serializer(mode="wrap")
    def _name_scores_for_the_metric(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        plain = serialize(self)
        for point in plain["layers"]:
            point[f"select_{self.metric}"] = point.pop("score")
            if point["name"] is None:
                del point["name"]
        name = {} if self.name is None else {"name": self.name}
        return {"layer": self.layer, **name, self.metric: plain["score"], "p": self.p, "layers": plain["layers"]}

    @model_validator(mode="before")
    @classmethod
    def _read_scores_named_for_the_metric(cls, given: Any) -> Any:
        if not isinstance(given, dict) or "metric" in given:
            return given
        metric = next(name for name in _METRICS if name in given)
        layers = [SelectScore.from_json(point | {"score": point[f"select_{metric}"]}) for point in given["layers"]]
        named = {"layer": given["layer"], "name": given.get("name")}
        return named | {"metric": metric, "score": given[metric], "p": given["p"], "layers": layers}


class ProbeVerdict(Verdict[ProbeHeadline]):
    """The chosen probe's held-out score, beside those of its controls."""

    score: Interval | None
    chance: float
    p: float
    permuted: list[float | None]
    """The held-out scores of the probes that were fitted to permuted labels."""
    mlp: NonlinearScore
    selectivity: list[Selectivity]
    compression: float | None
    baselines: list[Baseline]
    length: LengthComparison | None = None
    points: Points

    def summary(self) -> list[str]:
        assert self.headline
        name = "" if self.headline.name is None else f", {self.headline.name!r}"
        return [f"The probe reads layer {self.headline.layer}{name}."]
