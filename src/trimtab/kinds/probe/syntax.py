"""Fit and test the structural probe on a treebank."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import polars as pl
from safetensors.numpy import load_file, save_file

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.methods.structure import Sentence, fit_structure, uuas
from trimtab.stages.activations import Activations
from trimtab.stages.sets import HeldoutSplit, SelectSplit, Split, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import mean_interval

_MAP = "structure.safetensors"
_DRAWN_WORDS = 14


def sentences_of(split: Split) -> list[Sentence]:
    """Of a sentence that stands twice, one copy. Those with no edge to find are left out."""
    if split.rows["head"].has_nulls():
        raise BadInput("`probe.structure` needs a CoNLL-U file with a head for every word.")
    words = split.rows.with_row_index().unique(["reply", "start"], keep="first", maintain_order=True)
    words = words.with_columns(word=pl.col("reply").str.slice(pl.col("start"), pl.col("end") - pl.col("start")))
    grouped = words.group_by("reply", maintain_order=True).agg(pl.col("group").first(), "word", "head", "index")
    found = [Sentence(*row) for row in grouped.drop("reply").iter_rows()]
    for one in found:
        if not all(0 <= head <= len(one.words) for head in one.heads) or not np.isfinite(one.distances).all():
            raise BadInput(f"The heads of the sentence {' '.join(one.words)[:80]!r} do not form a tree.")
    usable = [one for one in found if len(one.scored) > 1]
    if not usable:
        raise BadInput(
            f"`probe.structure` needs sentences of two words or more, and the {split.facts['split']} split has none."
        )
    return usable


# TODO(redesign) @stage(Artifact, version=0)
def structural_probe(
    ctx: StageContext,
    folder: Path,
    train: TrainSplit,
    activations: Activations,
    select: SelectSplit,
    select_activations: Activations,
    layers: Sequence[int],
    ranks: Sequence[int],
    seed: int,
) -> Record:
    """Every layer at the highest rank, and then every rank at the best layer."""
    fitting, choosing = sentences_of(train), sentences_of(select)
    maps, scores = {}, {}

    def fit(sites: list[tuple[int, int]]) -> tuple[int, int]:
        for layer, rank in ctx.progress.track([site for site in sites if site not in maps], "Fitting trees"):
            maps[layer, rank] = fit_structure(fitting, activations.at(layer, "span"), rank, seed)
            scores[layer, rank] = uuas(choosing, select_activations.at(layer, "span") @ maps[layer, rank])
        return max(sites, key=scores.__getitem__)

    layer, _ = fit([(layer, max(ranks)) for layer in layers])
    layer, rank = fit([(layer, rank) for rank in sorted(ranks)])
    save_file({"map": np.ascontiguousarray(maps[layer, rank])}, folder / _MAP)
    curve = [{"layer": at, "rank": size, "uuas": score} for (at, size), score in sorted(scores.items())]
    return {"layer": layer, "rank": rank, "curve": curve}


# TODO(redesign) @stage(Artifact, version=0)
def structure_scores(
    ctx: StageContext, folder: Path, probe: Artifact, heldout: HeldoutSplit, activations: Activations
) -> Record:
    sentences = sentences_of(heldout)
    mapped = activations.at(probe.facts["layer"], "span") @ load_file(probe.folder / _MAP)["map"]
    trees = [one.predicted(mapped) for one in sentences]
    edges = [
        (one.group, edge in tree, edge in one.chain)
        for one, tree in zip(sentences, trees, strict=True)
        for edge in sorted(one.gold)
    ]
    groups, (found, chain) = [edge[0] for edge in edges], np.array([edge[1:] for edge in edges], dtype=float).T
    # By its length alone, so that the drawing is no showpiece.
    drawn = min(sentences, key=lambda one: abs(len(one.words) - _DRAWN_WORDS))
    return probe.facts | {
        "uuas": mean_interval(found, groups),
        "chain": mean_interval(chain, groups),
        "gain": mean_interval(found - chain, groups),
        "sentences": len(sentences),
        "tree": {"words": drawn.words, "gold": sorted(drawn.gold), "found": sorted(drawn.predicted(mapped))},
        "remarks": [],
    }
