"""The data that steering needs besides the study's own: neutral prompts, and the side tables of `evaluate`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from trimtab.data.rows import Rows, read_prompts
from trimtab.data.side_sets import read_benchmark, read_replies, read_texts, read_triples
from trimtab.data.side_texts import BENCHMARK, LABELLED, TRIPLES
from trimtab.data.spec import NO_TRAIN, RowSource
from trimtab.data_contracts.rows import neutral_contract, rows_contract
from trimtab.graph import sources
from trimtab.graph.asset import Asset
from trimtab.graph.call import call
from trimtab.graph.shared import JUDGED_SPLITS, SharedAssets
from trimtab.graph.step_names import READING, SPLITTING
from trimtab.kinds.steer.spec import NEIGHBOURS, Evaluate
from trimtab.stages.sets import HeldoutSplit, RowSet, SelectSplit, SideTable, heldout_split, select_split


@dataclass(frozen=True)
class NeutralAssets:
    """The prompts that KL is measured on, and their two halves."""

    rows: Asset[RowSet]
    select: Asset[SelectSplit]
    heldout: Asset[HeldoutSplit]


def neutral_assets(source: RowSource, key: str, reply_tokens: int, shared: SharedAssets) -> NeutralAssets:
    """`key` names the prompts in the study, and `reply_tokens` is the room that each must leave."""
    rows = Asset(
        "neutral_set",
        call(sources.prompt_set, source),
        "Ordinary prompts, on which an edit should change little. KL is measured on them.",
        doing=READING,
        source=True,
        reads=[key],
        show=sources.preview,
    )
    rows.contract(
        "neutral_is_sound",
        "No empty text or leak, and enough groups in each split.",
        call(rows_contract, rows, JUDGED_SPLITS),
    )
    rows.contract(
        "neutral_is_not_held_out",
        "No held-out prompt is among the neutral ones that the KL budget is applied on.",
        call(neutral_contract, rows, shared.judged_set),
    )
    rows.contract(
        "neutral_fits_the_model",
        "Every prompt and its reply fit the model's context.",
        shared.fit_the_model(rows, reply_tokens),
    )
    select = Asset(
        "neutral_select",
        call(select_split, rows),
        "The neutral prompts that the KL budget is applied on.",
        doing=SPLITTING,
        show=sources.preview,
    )
    heldout = Asset(
        "neutral_heldout",
        call(heldout_split, rows),
        "The neutral prompts that the reported KL is measured on.",
        doing=SPLITTING,
        show=sources.preview,
        label="the neutral prompts",
        apart_from=[select],
    )
    return NeutralAssets(rows, select, heldout)


def evaluation_tables(evaluate: Evaluate) -> dict[str, SideTable]:
    """The side tables that a study's `evaluate` names."""
    tables = {
        name: SideTable(partial(read_prompts, source, NO_TRAIN), must_be_unseen=name.startswith("transfer."))
        for name, source in evaluate.prompt_sets.items()
    }
    if evaluate.neighbours:
        tables[NEIGHBOURS] = SideTable(partial(read_prompts, evaluate.neighbours, NO_TRAIN), must_be_unseen=True)
    readers: list[tuple[str, Any, Callable[[Any], Rows]]] = [
        ("prose", evaluate.prose, read_texts),
        ("on_topic", evaluate.on_topic, read_texts),
        (BENCHMARK, evaluate.benchmark, read_benchmark),
        (TRIPLES, evaluate.triples, read_triples),
        (LABELLED, evaluate.labelled_replies, read_replies),
    ]
    return tables | {name: SideTable(partial(read, source)) for name, source, read in readers if source}
