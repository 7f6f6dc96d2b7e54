"""The splits of a data set that one section reads for itself, such as the samples of a fine-tune."""

from dataclasses import dataclass

from trimtab.data_contracts.samples import samples_apart_contract
from trimtab.graph import sources
from trimtab.graph.asset import Asset
from trimtab.graph.call import Call, call
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import SPLITTING
from trimtab.stages import sets
from trimtab.stages.sets import HeldoutSplit, RowSet, SelectSplit, TrainSplit


@dataclass(frozen=True)
class SectionRows:
    rows: Asset[RowSet]
    train: Asset[TrainSplit]
    select: Asset[SelectSplit]
    heldout: Asset[HeldoutSplit]


def _with_own_splits(rows: Asset[RowSet], noun: str) -> SectionRows:
    def split(name: str, cut: Call, purpose: str) -> Asset:
        return Asset(
            f"{noun}_{name}",
            cut,
            f"The {noun.replace('_', ' ')} that {purpose}.",
            doing=SPLITTING,
            show=sources.preview,
        )

    return SectionRows(
        rows,
        split("train", call(sets.train_split, rows), "are trained on"),
        split("select", call(sets.select_split, rows), "settings are chosen on"),
        split("heldout", call(sets.heldout_split, rows), "the trained model is tested on"),
    )


def section_rows(shared: SharedAssets, rows: Asset[RowSet], noun: str, *, near_copies: bool) -> SectionRows:
    """In a study that has no other data, these rows' splits are the study's own. Otherwise `noun` names them."""
    if shared.contrast_set or shared.prompt_set:
        rows.contract(
            f"{noun}_are_not_held_out",
            "No row has a held-out prompt of the study, or a near copy of one.",
            call(samples_apart_contract, rows, shared.judged_set, near_copies),
        )
        shared.fits_on(rows)
        split = _with_own_splits(rows, noun)
    else:
        shared.takes_as_data(rows)
        split = SectionRows(rows, shared.train, shared.select, shared.heldout)
    split.heldout.label = f"the held-out {noun.replace('_', ' ')}"
    # Their prompts may stand in the study's other data, and in samples that are split by their replies.
    split.heldout.apart_from = [split.train, split.select]
    return split
