"""The samples of a fine-tune as assets: their contracts, and their three splits."""

from trimtab.data.samples import SampleSource, read_samples
from trimtab.data_contracts.rows import rows_contract
from trimtab.data_contracts.samples import replies_contract
from trimtab.graph import sources
from trimtab.graph.asset import Asset
from trimtab.graph.call import call
from trimtab.graph.section_rows import SectionRows, section_rows
from trimtab.graph.shared import SharedAssets
from trimtab.stages import sets
from trimtab.stages.sets import RowSet
from trimtab.stages.stage_context import StageContext

SAMPLE_SET = "sample_set"
"""The name of the asset that holds a section's samples, unless it gives another `noun`."""


def _sample_set(ctx: StageContext, source: SampleSource) -> RowSet:
    return sets.stored_rows(ctx, read_samples(source))


def sample_assets(
    key: str, source: SampleSource, shared: SharedAssets, reply_tokens: int = 0, noun: str = "sample"
) -> SectionRows:
    """`key` names the samples in the study, and `reply_tokens` is the room that each prompt must leave.

    The assets are named after `noun`, so a second file of samples needs another.
    """
    about = "The replies to train on, each assigned to a split by its group."
    read = call(_sample_set, source)
    rows = Asset(f"{noun}_set", read, about, source=True, reads=[key], show=sources.preview)
    rows.contract("samples_have_replies", "Every sample has a prompt and a reply.", call(replies_contract, rows))
    rows.contract(
        "samples_are_sound",
        "No empty text or leak, and enough groups to train and to test on.",
        call(rows_contract, rows, ["train", "heldout"]),
    )
    rows.contract(
        "samples_fit_the_model",
        "Every sample fits the model's context.",
        shared.fit_the_model(rows, reply_tokens),
    )
    return section_rows(shared, rows, f"{noun}s", near_copies=source.near_copies == "group")
