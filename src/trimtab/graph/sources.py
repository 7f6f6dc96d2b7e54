"""Read a study's files into the artifacts of its shared sources, and describe those for Dagster."""

from collections.abc import Mapping

from trimtab.core.errors import BadInput
from trimtab.data.layouts import Labels
from trimtab.data.rows import read_contrast, read_prompts
from trimtab.data.spec import NO_TRAIN, ContrastSource, RowSource, Shares
from trimtab.graph.asset import Metadata
from trimtab.model.spec import ModelSpec, Reading
from trimtab.stages import sets
from trimtab.stages.defaults import reading_for
from trimtab.stages.model import Model
from trimtab.stages.sets import RowSet, SideSets, SideTable, Split
from trimtab.stages.stage_context import StageContext

_PREVIEW_ROWS = 8


def contrast_set(
    ctx: StageContext,
    source: ContrastSource,
    shares: Shares,
    labels: Labels,
    read: Reading,
    reads_replies: bool = False,
) -> RowSet:
    """The rows of a contrast set. `shares` apply unless the source has its own."""
    rows = read_contrast(source, source.shares or shares, labels)
    if reads_replies and (column := rows.unread_replies):
        raise BadInput(
            f"{source.name} has the column {column!r}. Say `text: {column}` to watch it too, or `text: null`."
        )
    stored = sets.stored_rows(ctx, rows)
    reading_for(read, stored.result)  # This refuses a way of reading that the rows do not allow.
    return stored


def prompt_set(ctx: StageContext, source: RowSource) -> RowSet:
    """Prompts, split in half into select and held-out rows."""
    return sets.stored_rows(ctx, read_prompts(source, NO_TRAIN))


def side_sets(ctx: StageContext, tables: Mapping[str, SideTable]) -> SideSets:
    return sets.side_sets(ctx, {name: table.read() for name, table in tables.items()})


def context_length(model: Model) -> int:
    return model.result.context


def require_generation(spec: ModelSpec, model: Model) -> None:
    if not model.result.generates:
        raise BadInput(f"{spec.id} is an encoder, which generates no text to steer or to score. It can be probed.")


def describe_model(ctx: StageContext, spec: ModelSpec, model: Model) -> Metadata:
    shown = model.result.model_dump(include={"family", "depth", "width", "context", "device", "dtype", "fingerprint"})
    return {"model": spec.id, "revision": ctx.locate(spec).revision or "local", **shown}


def preview(artifact: RowSet | Split) -> Metadata:
    """The size and the first rows of a data set or a split."""
    rows = artifact.rows.drop("subject", "id", "opening", strict=False)
    return {
        "dagster/row_count": rows.height,
        "rows": artifact.result.rows,
        "groups": artifact.result.groups,
        "preview": rows.head(_PREVIEW_ROWS).to_dicts(),
    }
