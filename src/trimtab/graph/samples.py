"""The samples of a fine-tune as assets: their contracts, and their three splits."""

from collections.abc import Sequence

from trimtab.data.samples import SampleSource, read_samples
from trimtab.data_contracts.rows import rows_contract
from trimtab.data_contracts.samples import replies_contract
from trimtab.graph import sources
from trimtab.graph.asset import Asset
from trimtab.graph.call import call
from trimtab.graph.section_rows import SectionRows, section_rows
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import READING
from trimtab.stages import sets
from trimtab.stages.sets import RowSet
from trimtab.stages.stage_context import StageContext

SAMPLE_SET = "sample_set"
"""The name of the asset that holds a section's samples, unless it gives another `noun`."""


def _sample_set(ctx: StageContext, source: SampleSource) -> RowSet:
    return sets.stored_rows(ctx, read_samples(source))


def sample_rows(
    name: str, key: str, source: SampleSource, shared: SharedAssets, splits: Sequence[str], reply_tokens: int = 0
) -> Asset[RowSet]:
    """`key` names the samples in the study. They must fill these `splits`, and leave room for `reply_tokens`."""
    about = "The replies to train on, each assigned to a split by its group."
    read = call(_sample_set, source)
    rows = Asset(name, read, about, doing=READING, source=True, reads=[key], show=sources.preview)
    rows.contract("samples_have_replies", "Every sample has a prompt and a reply.", call(replies_contract, rows))
    rows.contract(
        "samples_are_sound",
        "No empty text or leak, and enough groups in each split that is used.",
        call(rows_contract, rows, list(splits)),
    )
    rows.contract(
        "samples_fit_the_model",
        "Every sample fits the model's context.",
        shared.fit_the_model(rows, reply_tokens),
    )
    return rows


def sample_assets(
    key: str, source: SampleSource, shared: SharedAssets, reply_tokens: int = 0, noun: str = "sample"
) -> SectionRows:
    """The samples that a section trains on and is tested on.

    The assets are named after `noun`, so a second file of samples needs another.
    """
    rows = sample_rows(f"{noun}_set", key, source, shared, ["train", "heldout"], reply_tokens)
    return section_rows(shared, rows, f"{noun}s", near_copies=source.near_copies == "group")
