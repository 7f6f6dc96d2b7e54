"""Try the neurons that beat the random directions again, on held-out prompts."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL
from trimtab.core.files import Record
from trimtab.kinds.neurons.fit import push
from trimtab.methods.clusters import coherent_words
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.directions import Directions
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import mean_interval, placebo_p
from trimtab.stats.scores import SCORES_FILE, table_of
from trimtab.stats.verdict import SIGNIFICANCE, Criterion, judged

CONFIRMING_PROMPTS = 16


def beyond_chance(blocks: Sequence[Record]) -> float:
    """Fisher's exact p that neurons hold more than their share of each block's top 5% of units."""
    from scipy.stats import fisher_exact

    top, sizes = (
        np.sum([one["in_top"] for one in blocks], 0),
        np.sum([[one["neurons"], one["random"]] for one in blocks], 0),
    )
    return float(fisher_exact([top, sizes - top], "greater").pvalue)


def _gates(blocks: Sequence[Record], share: float, confirmed: int, tried: int, prompts: int) -> Iterator[Criterion]:
    p, beat = beyond_chance(blocks), sum(one["beat_all"] for one in blocks)
    chance = sum(one["neurons"] / (one["random"] + 1) for one in blocks)
    told = f"{share:.1%} of the neurons lie above the random directions' 95th percentile (p = {p:.2g}). "
    told += f"{beat} beat every random direction, where chance gives {chance:.1f}."
    yield Criterion("Beyond chance", "passed" if p <= SIGNIFICANCE else "failed", told)
    told = f"{confirmed} of the best {tried} brought out their words again on {prompts} fresh prompts."
    yield Criterion("Confirmed", "passed" if confirmed else "failed", told if tried else "No neuron qualified.")


# TODO(redesign) @stage(Artifact, version=0)
def neuron_verdict(ctx: StageContext, folder: Path, model: Model, sweep: Directions, heldout: HeldoutSplit) -> Record:
    """A unit is confirmed if its words, frozen, come up more than in the original model and under every rival."""
    facts, cases = sweep.facts, heldout.cases(1, CONFIRMING_PROMPTS)
    lines, groups = [*facts["candidates"], *facts["rivals"]], [case.group for case in cases]
    units = [*(sweep.by_name[one["direction"]].unit for one in facts["candidates"]), *sweep["rivals"]]
    edits = [
        push(unit, one["block"], one["strength"] * facts["norms"][one["block"]])
        for one, unit in zip(lines, units, strict=True)
    ]
    original, *arms = CachedModel(ctx, model).replies(
        [case.prompt for case in cases], [ORIGINAL, *edits], facts["tokens"]
    )
    said, count, found, scores = list(map(coherent_words, [*arms, original])), len(facts["candidates"]), [], []
    for index, line in enumerate(lines):
        hits = np.array([[bool(words.intersection(line["words"])) for words in arm] for arm in said], float)
        gain, others = (
            mean_interval(hits[index] - hits[-1], groups, (-1, 1)),
            [i for i in range(count, len(lines)) if i != index],
        )
        p = placebo_p(hits[index].mean(), hits[others].mean(axis=1))
        passed = gain.low > 0 and p <= 1 / (1 + len(others))
        found.append(line | {"gain": gain, "confirmed": passed, "fresh": arms[index][int(hits[index].argmax())].text})
        arm = line.get("direction", f"random {index - count + 1}")
        scores += [
            ("heldout", case.id, case.group, arm, "words", 0, hit) for case, hit in zip(cases, hits[index], strict=True)
        ]
    table_of(scores).write_parquet(folder / SCORES_FILE)
    levers, rivals = [one for one in found[:count] if one["confirmed"]], sum(one["confirmed"] for one in found[count:])
    share = float(np.mean([one["above_percentile"] for one in facts["blocks"]]))
    empty = sorted({one["block"] for one in (*facts["blocks"], *facts["survey"]) if one["flagged"]})
    remarks = [f"{rivals} of the {len(found) - count} best random directions pass the same confirmation."] * bool(
        rivals
    )
    remarks += [f"Pushes at block {block} often give empty text, so its figures say little." for block in empty]
    headline = {"strengths": facts["strengths"], "above_percentile": share}
    headline["levers"] = [{name: one[name] for name in ("block", "neuron", "strength", "words")} for one in levers]
    lead = {"lead": levers[0]["direction"] if levers else None}
    gates = list(_gates(facts["blocks"], share, len(levers), count, len(cases)))
    result = judged(gates, len(set(groups)), ["Confirmed"])
    return result | {"headline": headline, "figure": share, "remarks": remarks, "tried": found[:count]} | lead
