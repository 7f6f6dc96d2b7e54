"""The samples of a fine-tune as assets: their contracts, and their three splits."""

from dataclasses import dataclass

from trimtab.data.samples import SampleSource, read_samples
from trimtab.data_contracts.rows import rows_contract
from trimtab.data_contracts.samples import replies_contract, samples_apart_contract
from trimtab.graph import sources
from trimtab.graph.asset import Asset
from trimtab.graph.call import Call, call
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.finetune.spec import Finetune
from trimtab.stages import sets
from trimtab.stages.sets import HeldoutSplit, RowSet, SelectSplit, TrainSplit
from trimtab.stages.stage_context import StageContext

SAMPLE_SET, SAMPLES_KEY = "sample_set", "finetune.samples"


@dataclass(frozen=True)
class SampleAssets:
    rows: Asset[RowSet]
    train: Asset[TrainSplit]
    select: Asset[SelectSplit]
    heldout: Asset[HeldoutSplit]


def _sample_set(ctx: StageContext, source: SampleSource) -> RowSet:
    return sets.stored_rows(ctx, read_samples(source))


def _rows(spec: Finetune, shared: SharedAssets) -> Asset[RowSet]:
    about = "The replies to train on, each assigned to a split by its group."
    read = call(_sample_set, spec.samples)
    rows = Asset(SAMPLE_SET, read, about, source=True, reads=[SAMPLES_KEY], show=sources.preview)
    rows.contract("samples_have_replies", "Every sample has a prompt and a reply.", call(replies_contract, rows))
    rows.contract(
        "samples_are_sound",
        "No empty text or leak, and enough groups to train and to test on.",
        call(rows_contract, rows, ["train", "heldout"]),
    )
    rows.contract(
        "samples_fit_the_model",
        "Every sample fits the model's context.",
        shared.fit_the_model(rows, spec.reply_tokens),
    )
    return rows


def _with_own_splits(rows: Asset[RowSet]) -> SampleAssets:
    def split(name: str, cut: Call, description: str) -> Asset:
        return Asset(f"samples_{name}", cut, description, show=sources.preview)

    return SampleAssets(
        rows,
        split("train", call(sets.train_split, rows), "The samples that are trained on."),
        split("select", call(sets.select_split, rows), "The samples that a strength is chosen on."),
        split("heldout", call(sets.heldout_split, rows), "The samples that tell whether the task was learned."),
    )


def sample_assets(spec: Finetune, shared: SharedAssets) -> SampleAssets:
    """In a study that has no other data, the samples' splits are the study's own."""
    rows = _rows(spec, shared)
    if shared.contrast_set or shared.prompt_set:
        rows.contract(
            "samples_are_not_held_out",
            "No sample has a held-out prompt of the study, or a near copy of one.",
            call(samples_apart_contract, rows, shared.judged_set, spec.samples.near_copies == "group"),
        )
        shared.fits_on(rows)
        samples = _with_own_splits(rows)
    else:
        shared.takes_as_data(rows)
        samples = SampleAssets(rows, shared.train, shared.select, shared.heldout)
    samples.heldout.label = "the held-out samples"
    # Their prompts may stand in the study's other data, and in samples that are split by their replies.
    samples.heldout.apart_from = [samples.train, samples.select]
    return samples
