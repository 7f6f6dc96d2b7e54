"""Fit and test the structural probe, which reads a sentence's parse tree from the activations of its words."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import Field
from safetensors.numpy import save_file

from trimtab.core.artifact import Tested
from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.evaluate.probe_device import fitting_device
from trimtab.methods.structure import Sentence, fit_structure, uuas
from trimtab.stages.activations import Activations
from trimtab.stages.arrays import Arrays
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit, SelectSplit, Split, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval

_DRAWN_WORDS = 14


class MapScore(Result):
    """The share of the select split's edges (UUAS) that the map of one layer and rank finds."""

    layer: int
    rank: int
    uuas: float


class StructureFit(Result):
    """The layer and rank that the select split chose, and the score of each that was tried."""

    layer: int
    rank: int
    curve: list[MapScore]


class StructuralProbe(Arrays):
    """Holds `map`, under which the squared distance between two words is like their distance in the parse tree."""

    result: StructureFit
    file = "structure.safetensors"

    def as_tested(self) -> Tested:
        return Tested("structural probe", self.files[self.file], self.result.layer)


class DrawnTree(Result):
    """One sentence, with the edges of the treebank's parse and those that the probe found."""

    words: list[str]
    gold: list[tuple[int, int]]
    found: list[tuple[int, int]]


class StructureScores(StructureFit):
    """The share of held-out edges that the probe finds, beside the share that join neighbouring words."""

    uuas: Interval
    chain: Interval
    gain: Interval
    sentences: int
    tree: DrawnTree
    remarks: list[str] = Field(default_factory=list)


def _require_a_tree(sentence: Sentence) -> None:
    heads_are_words = all(0 <= head <= len(sentence.words) for head in sentence.heads)
    if not heads_are_words or not np.isfinite(sentence.distances).all():
        raise BadInput(f"The heads of the sentence {' '.join(sentence.words)[:80]!r} do not form a tree.")


def sentences_of(split: Split) -> list[Sentence]:
    """The split's distinct sentences, without those that have no edge to find. A split with no trees is refused."""
    if split.rows["head"].has_nulls():
        raise BadInput("`probe.structure` needs a CoNLL-U file with a head for every word.")
    words = split.rows.with_row_index().unique(["reply", "start"], keep="first", maintain_order=True)
    word_length = pl.col("end") - pl.col("start")
    words = words.with_columns(word=pl.col("reply").str.slice(pl.col("start"), word_length))
    by_sentence = words.group_by("reply", maintain_order=True).agg(pl.col("group").first(), "word", "head", "index")
    sentences = [Sentence(*row) for row in by_sentence.drop("reply").iter_rows()]
    for sentence in sentences:
        _require_a_tree(sentence)
    usable = [sentence for sentence in sentences if len(sentence.scored) > 1]
    if not usable:
        raise BadInput(
            f"`probe.structure` needs sentences of two words or more, and the {split.result.split} split has none."
        )
    return usable


def require_trees(split: Split) -> None:
    """Refuse a split whose sentences have no parse trees."""
    sentences_of(split)


@stage(StructuralProbe, role="fit")
def structural_probe(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
    layers: Sequence[int],
    ranks: Sequence[int],
    seed: int,
) -> StructureFit:
    """Choose the layer by trying every layer at the highest rank. Then choose the rank at that layer."""
    train_sentences = sentences_of(train)
    select_sentences = sentences_of(select)
    device = fitting_device(ctx, model)
    maps: dict[tuple[int, int], np.ndarray] = {}
    scores: dict[tuple[int, int], float] = {}

    def best_of(candidates: list[tuple[int, int]]) -> tuple[int, int]:
        untried = [candidate for candidate in candidates if candidate not in maps]
        for layer, rank in ctx.progress.track(untried, "Fitting trees"):
            maps[layer, rank] = fit_structure(train_sentences, activations.at(layer, "span"), rank, seed, device)
            mapped = select_activations.at(layer, "span") @ maps[layer, rank]
            scores[layer, rank] = uuas(select_sentences, mapped)
        return max(candidates, key=lambda candidate: scores[candidate])

    best_layer, _ = best_of([(layer, max(ranks)) for layer in layers])
    _, best_rank = best_of([(best_layer, rank) for rank in sorted(ranks)])
    save_file({"map": np.ascontiguousarray(maps[best_layer, best_rank])}, folder / StructuralProbe.file)
    curve = [MapScore(layer=layer, rank=rank, uuas=score) for (layer, rank), score in sorted(scores.items())]
    return StructureFit(layer=best_layer, rank=best_rank, curve=curve)


@stage(role="evaluate")
def structure_scores(
    ctx: StageContext, folder: Path, probe: StructuralProbe, heldout: HeldoutSplit, activations: Activations
) -> StructureScores:
    """Test the structural probe on held-out sentences, against the chain that joins each word to the next."""
    sentences = sentences_of(heldout)
    mapped = activations.at(probe.result.layer, "span") @ probe["map"]
    groups, found_by_probe, found_by_chain = [], [], []  # Each has an item for every edge of the treebank.
    for sentence in sentences:
        predicted = sentence.predicted(mapped)
        for edge in sorted(sentence.gold):
            groups.append(sentence.group)
            found_by_probe.append(edge in predicted)
            found_by_chain.append(edge in sentence.chain)
    probe_hits = np.array(found_by_probe, dtype=float)
    chain_hits = np.array(found_by_chain, dtype=float)

    # The sentence is picked by its length alone, so that the drawing does not flatter the probe.
    drawn = min(sentences, key=lambda sentence: abs(len(sentence.words) - _DRAWN_WORDS))
    return StructureScores(
        **dict(probe.result),
        uuas=mean_interval(probe_hits, groups),
        chain=mean_interval(chain_hits, groups),
        gain=mean_interval(probe_hits - chain_hits, groups),
        sentences=len(sentences),
        tree=DrawnTree(words=drawn.words, gold=sorted(drawn.gold), found=sorted(drawn.predicted(mapped))),
    )
