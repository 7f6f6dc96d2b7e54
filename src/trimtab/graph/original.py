"""The result that a retest starts from, and the rule that the retested model must have its model's shape."""

from pathlib import Path

from pydantic import Field

from trimtab.core.artifact import Artifact, Reference
from trimtab.core.errors import BadInput, Damaged, listing
from trimtab.core.result import Result
from trimtab.core.spec import Spec, Words
from trimtab.evaluate.stored_report import StoredReport
from trimtab.graph.standing_edit import EditOfResult
from trimtab.model.spec import ModelSpec
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_SIZES_IN_WORDS = {
    "depth": "{} blocks",
    "width": "a width of {}",
    "heads": "{} heads in a block",
    "head_size": "heads of size {}",
}


class Retest(Spec):
    """A result whose frozen edit or monitor is evaluated on this study's `model`, with the same rows and limits."""

    shorthand = "study"

    study: Words
    """A study that has been run in this home: its name, or its file."""
    report: str | None = Field(None, pattern=r"^[0-9a-f]{32}$")
    """One of its results, by the name of the folder that its report lies in. By default, the latest."""
    edit: EditOfResult | None = None
    """An edit that the model has meanwhile. Only a monitor can be retested under one."""


class OriginalResult(Result):
    study: str
    report: str
    """The key of its report."""
    model: str
    """Its model's folder or hub id. If that had an adapter, this is the adapter's."""
    model_fingerprint: str
    shape: dict[str, int]
    fingerprint: str
    """Of its data, which is the retest's data too."""
    tested: list[str]
    """The sorts of thing that it tested, as the held-out log names them."""
    assets: dict[str, Reference]
    """Where its artifacts are, by the name of their asset."""


Original = Artifact[OriginalResult]


def _shape_of(model: Model) -> dict[str, int]:
    return {name: getattr(model.result, name) for name in _SIZES_IN_WORDS}


@stage(role="report")
def original(
    ctx: StageContext, folder: Path, model: Model, about: dict[str, object], assets: dict[str, Reference]
) -> OriginalResult:
    """`about` holds what the original report says of itself."""
    of_the_model = {"model_fingerprint": model.fingerprint, "shape": _shape_of(model)}
    return OriginalResult.model_validate({**about, **of_the_model, "assets": assets})


def read_original(ctx: StageContext, retest: Retest) -> Original:
    """Find the result that a retest names."""
    report = ctx.store.find(StoredReport, f"report/{retest.report}")
    if report is None:
        raise Damaged(f"The report {retest.report} of {retest.study} is missing or damaged. Run that study again.")
    about: dict[str, object] = {
        "study": retest.study,
        "report": report.key,
        "model": report.model_name,
        "fingerprint": report.result.data.fingerprint,
        "tested": sorted(report.result.tries),
    }
    return original(ctx, report.asset(ctx.store, Model, "model"), about, report.assets)


def require_assets(first: Original, needed: list[str]) -> None:
    """Refuse a result that has no artifact for one of these assets, since a retest may not make one in its place."""
    if missing := [name for name in needed if name not in first.result.assets]:
        raise BadInput(
            f"This result of {first.result.study} was made by an earlier release, and lacks what a retest needs "
            f"({listing(missing, 4)}). Run {first.result.study} again, and retest its new result."
        )


def require_the_same_shape(spec: ModelSpec, model: Model, first: Original, acts_on_heads: bool) -> None:
    """Refuse a model that the frozen vectors do not fit. They hold no tokens, so its vocabulary may differ."""
    shape, first_shape = _shape_of(model), first.result.shape
    sizes = list(_SIZES_IN_WORDS) if acts_on_heads else ["depth", "width"]
    if differing := [size for size in sizes if shape[size] != first_shape[size]]:
        has, had = (
            " and ".join(_SIZES_IN_WORDS[size].format(one[size]) for size in differing) for one in (shape, first_shape)
        )
        raise BadInput(
            f"The model {spec.adapter or spec.id} has another shape than the one that {first.result.study} was run on: "
            f"it has {has}, and {first.result.model} has {had}. So what was frozen there does not fit it. To fit and "
            f"test anew on this model, use `trimtab run` with `--model`."
        )
