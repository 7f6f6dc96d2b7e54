"""Test the probe on features beside the plain probe, on held-out rows and on shifted sets."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from pydantic import Field

from trimtab.core.artifact import Tested
from trimtab.core.result import Result
from trimtab.data.examples import take
from trimtab.display.figures import interval
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_length import LengthComparison, StoredLengthProbe, length_control
from trimtab.evaluate.probe_scores import output_lines, probe_criteria, scored
from trimtab.kinds.features.dictionary import StoredDictionary
from trimtab.kinds.features.encoding import FeatureEncoder
from trimtab.kinds.features.fit import FeatureProbes, RankedFeatures
from trimtab.methods.probes import BINARY, Labelled, Outputs
from trimtab.stages.activations import Activations, Capture
from trimtab.stages.model import Model
from trimtab.stages.sets import SHIFTED, HeldoutSplit, SideSets
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, placebo_p
from trimtab.stats.permutations import permuted_by_group
from trimtab.stats.scores import SCORES_FILE, Line, table_of
from trimtab.stats.verdict import Verdict, judged

_HELDOUT = "heldout"
_PERMUTATIONS = 99
_POOR_FIT = 0.5
"""A dictionary that explains less of the variance than this gets a remark."""


class ProbeComparison(Result):
    """The AUROC of both probes on one set. A set with only one class has none."""

    features: Interval | None
    plain: Interval | None
    gain: Interval | None
    """The AUROC of the probe on features, less that of the plain one."""


class FeaturesHeadline(Result):
    layer: int
    features: list[int]
    auroc: Interval | None
    plain_auroc: Interval | None
    p: float


class FeaturesVerdict(Verdict[FeaturesHeadline]):
    chosen_direction: str = Field(alias="lead")
    sets: dict[str, ProbeComparison]
    size: int
    """The number of features that the probe reads."""
    length: LengthComparison | None = None


class _TestSet(NamedTuple):
    name: str
    dataset: ProbeDataset
    states: Labelled
    """Its activations at the dictionary's layer."""


def _test_sets(
    ctx: StageContext, model: Model, layer: int, heldout: HeldoutSplit, activations: Activations, side_sets: SideSets
) -> Iterator[_TestSet]:
    """The held-out rows, and then each shifted set."""
    position = activations.positions[-1]
    dataset = ProbeDataset(heldout.rows, BINARY, activations)
    yield _TestSet(_HELDOUT, dataset, dataset.at(layer, position))
    one_layer = Capture(activations.reading, (layer,))
    for name in side_sets.names:
        if name.startswith(SHIFTED):
            dataset = ProbeDataset(take(side_sets.table(name), None, balance=False), BINARY)
            yield _TestSet(name.replace(".", ": "), dataset, dataset.read(ctx, model, one_layer, position))


def _permutation_p(auroc: float, heldout: ProbeDataset, outputs: Outputs, seed: int) -> float:
    """The rank of a probe's AUROC among those that its outputs get against permuted labels.

    Refitting to shuffled labels would be no control: on a few chosen features it gives this probe or its opposite.
    """
    permutations = permuted_by_group(heldout.targets, heldout.groups, _PERMUTATIONS, seed)
    by_chance = [BINARY.score(targets, outputs) for targets in permutations]
    return placebo_p(auroc, by_chance)


def _remarks(comparisons: Mapping[str, ProbeComparison], explained: float) -> Iterator[str]:
    for name, comparison in comparisons.items():
        gain = comparison.gain
        if gain and (gain.low > 0 or gain.high < 0):
            outcome = "beats" if gain.low > 0 else "falls short of"
            yield (
                f"On the set “{name}”, the probe on features {outcome} the plain one: "
                f"the difference in AUROC is {interval(gain, signed=True)}."
            )
    if explained < _POOR_FIT:
        yield f"The dictionary explains {explained:.0%} of the variance here. Is it for this model and such text?"


def _tested(probes: FeatureProbes, dictionary: StoredDictionary) -> list[Tested]:
    """Only the probes are put to the test. The ranking reaches the held-out rows through them."""
    return [Tested("feature probe", probes.identity, dictionary.result.layer)]


@stage(role="evaluate", tests=_tested)
def feature_verdict(
    ctx: StageContext,
    folder: Path,
    model: Model,
    dictionary: StoredDictionary,
    features: RankedFeatures,
    probes: FeatureProbes,
    length_probe: StoredLengthProbe,
    heldout: HeldoutSplit,
    activations: Activations,
    side_sets: SideSets,
    seed: int,
) -> FeaturesVerdict:
    """The verdict rests on the probe on features, on held-out rows. The plain probe and shifted sets give remarks."""
    layer = dictionary.result.layer
    encoder = FeatureEncoder(ctx, model, dictionary, activations.reading)
    test_sets = list(_test_sets(ctx, model, layer, heldout, activations, side_sets))
    outputs: dict[str, Outputs] = {}
    comparisons: dict[str, ProbeComparison] = {}
    lines: list[Line] = []
    for name, dataset, states in test_sets:
        outputs[name] = probes.on_features(encoder.labelled(dataset, probes.features).features)
        plain_outputs = probes.plain(states.features)
        comparisons[name] = ProbeComparison(
            features=scored(dataset, outputs[name]),
            plain=scored(dataset, plain_outputs),
            gain=scored(dataset, outputs[name], plain_outputs),
        )
        lines += output_lines(name, "features", dataset, outputs[name])
        lines += output_lines(name, "plain", dataset, plain_outputs)
    table_of(lines).write_parquet(folder / SCORES_FILE)

    heldout_set = test_sets[0].dataset
    auroc = comparisons[_HELDOUT].features
    p = _permutation_p(auroc.value, heldout_set, outputs[_HELDOUT], seed) if auroc else 1.0
    criteria = probe_criteria(heldout_set, auroc, p, _PERMUTATIONS, "permutations of the held-out labels")
    length = length_control(model.encoder(ctx), length_probe, heldout_set, outputs[_HELDOUT], auroc)
    criteria.append(length.criterion)
    outcome, criteria = judged(criteria, len(set(heldout_set.groups)), by_chance=[one.name for one in criteria])
    headline = FeaturesHeadline(
        layer=layer,
        features=[one.feature for one in features.result.ranked],
        auroc=auroc,
        plain_auroc=comparisons[_HELDOUT].plain,
        p=p,
    )
    remarks = [length.remark, *_remarks(comparisons, features.result.explained)]
    return FeaturesVerdict(
        outcome=outcome,
        criteria=criteria,
        headline=headline,
        figure=auroc.value if auroc else None,
        remarks=[remark for remark in remarks if remark],
        chosen_direction=next(iter(features.by_name)),
        sets=comparisons,
        size=probes.result.size,
        length=length.comparison,
    )
