"""Read a study's files into the artifacts of its shared sources, and describe those for Dagster."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product

import polars as pl

from trimtab.core.errors import BadInput, listing
from trimtab.data.fitted_rows import FittedRows
from trimtab.data.layouts import Labels
from trimtab.data.rows import Rows, read_contrast, read_prompts
from trimtab.data.spec import NO_TRAIN, ContrastSource, RowSource, Shares
from trimtab.graph.asset import Metadata
from trimtab.model.spec import ModelSpec, Reading
from trimtab.stages import sets
from trimtab.stages.defaults import reading_for
from trimtab.stages.fitted_rows import WithFittedRows
from trimtab.stages.model import Model
from trimtab.stages.sets import RowSet, SideSets, SideTable, Split
from trimtab.stages.stage_context import StageContext
from trimtab.stats.verdict import FEWEST_GROUPS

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


def _kept_out_of_heldout(rows: Rows, used: FittedRows) -> Rows:
    """Move each held-out group that has a `used` row to the select split."""
    frame = rows.frame.with_columns(kept_out=used.holds(rows.frame["subject"]))
    is_held_out = pl.col("split") == "heldout"
    frame = frame.with_columns(kept_out=is_held_out & pl.col("kept_out").any().over("group"))
    if not frame["kept_out"].any():
        return rows
    frame = frame.with_columns(split=pl.when("kept_out").then(pl.lit("select")).otherwise("split"))
    groups_left = frame.filter(is_held_out)["group"].n_unique()
    if groups_left < FEWEST_GROUPS:
        moved = frame.filter("kept_out")["row"].unique().sort().to_list()
        raise BadInput(
            f"{frame['source'][0]}, rows {listing(moved)}: the imported direction was fitted or chosen on these "
            f"prompts, so they cannot be held out. That leaves {groups_left} held-out groups, and a verdict needs "
            f"{FEWEST_GROUPS}. Give `prompts` a file with more prompts that the direction's own study did not use."
        )
    return replace(rows, frame=frame.with_columns(kept_out=pl.when("kept_out").then(True)))


def prompt_set(ctx: StageContext, source: RowSource, imported: Sequence[WithFittedRows] = ()) -> RowSet:
    """Prompts, split in half into select and held-out rows. None that an imported file was fitted on is held out."""
    rows = read_prompts(source, NO_TRAIN)
    for files in imported:
        rows = _kept_out_of_heldout(rows, files.fitted_on)
    return sets.stored_rows(ctx, rows)


def require_new_to_imports(side: SideSets, names: Sequence[str], imported: Sequence[WithFittedRows]) -> None:
    """Refuse prompts of these side sets that an imported file was fitted or chosen on."""
    for files, name in product(imported, names):
        table = side.table(name)
        used = table.filter(files.fitted_on.holds(table["subject"]))
        if used.height:
            raise BadInput(
                f"{used['source'][0]}, rows {listing(used['row'].unique().sort().to_list())}: the imported direction "
                f"was fitted or chosen on these prompts, so they cannot test `{name}`. Remove them from the file."
            )


def side_sets(ctx: StageContext, tables: Mapping[str, SideTable]) -> SideSets:
    return sets.side_sets(ctx, {name: table.read() for name, table in tables.items()})


def context_length(model: Model) -> int:
    return model.result.context


def require_generation(spec: ModelSpec, model: Model) -> None:
    if not model.result.generates:
        raise BadInput(f"{spec.id} is an encoder, which generates no text to steer or to score. It can be probed.")


def describe_model(ctx: StageContext, spec: ModelSpec, model: Model) -> Metadata:
    shown = model.result.model_dump(include={"family", "depth", "width", "context", "device", "dtype", "fingerprint"})
    return {"model": ctx.locate(spec).name, "revision": ctx.locate(spec).revision or "local", **shown}


def preview(artifact: RowSet | Split) -> Metadata:
    """The size and the first rows of a data set or a split."""
    rows = artifact.rows.drop("subject", "id", "opening", strict=False)
    return {
        "dagster/row_count": rows.height,
        "rows": artifact.result.rows,
        "groups": artifact.result.groups,
        "preview": rows.head(_PREVIEW_ROWS).to_dicts(),
    }
