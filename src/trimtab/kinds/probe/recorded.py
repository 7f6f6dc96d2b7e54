"""Test the chosen probe on held-out rows, where the activations were recorded from any network."""

from pathlib import Path

from trimtab.data.recording_file import INPUTS, TYPES, shuffled_key
from trimtab.evaluate.probe_dataset import ProbeDataset
from trimtab.evaluate.probe_device import fitting_device
from trimtab.kinds.probe.controls import Controls
from trimtab.kinds.probe.evaluate import verdict_of
from trimtab.kinds.probe.fit import Probes
from trimtab.kinds.probe.verdict import ProbeVerdict
from trimtab.methods.probes import Labelled
from trimtab.stages.recorded import Network, RecordedActivations
from trimtab.stages.sets import HeldoutSplit, SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.verdict import SIGNIFICANCE

INPUT_ALONE = "the input alone"
SHUFFLED = "the network with shuffled weights"


def _with_remark_on_permutations(verdict: ProbeVerdict) -> ProbeVerdict:
    """In a narrow layer, or one that holds little but the concept, a probe can find the concept by luck."""
    if not (verdict.score and verdict.score.low > verdict.chance and verdict.p > SIGNIFICANCE):
        return verdict
    remark = (
        "The probe beats chance, but some probes that were fitted to permuted labels do as well on the true ones. "
        "That happens where a layer is narrow or holds little but the concept, so that many directions read it. It "
        "does not show that the concept is absent."
    )
    return verdict.model_copy(update={"remarks": [remark, *verdict.remarks]})


@stage(role="evaluate")
def recorded_probe_verdict(
    ctx: StageContext,
    folder: Path,
    model: Network,
    probes: Probes,
    train: TrainSplit,
    activations: RecordedActivations,
    select: SelectSplit,
    select_activations: RecordedActivations,
    heldout: HeldoutSplit,
    heldout_activations: RecordedActivations,
    permutations: int,
    seed: int,
) -> ProbeVerdict:
    """The probe is supported if it beats chance, and probes that were fitted to permuted labels."""
    train_rows = probes.training(train, activations)
    select_rows = ProbeDataset(select.rows, probes.task, select_activations)
    heldout_rows = ProbeDataset(heldout.rows, probes.task, heldout_activations)
    controls = Controls(probes, train_rows, select_rows, heldout_rows, seed, fitting_device(ctx, model))
    splits = [(train_rows, activations), (select_rows, select_activations), (heldout_rows, heldout_activations)]

    def in_each_split(array: str) -> list[Labelled]:
        return [Labelled(recorded.read(array)[rows.kept], rows.targets) for rows, recorded in splits]

    simpler = {INPUT_ALONE: INPUTS, SHUFFLED: shuffled_key(probes.chosen.layer)}
    at_hand = {name: array for name, array in simpler.items() if array in activations.recording}
    baselines = [controls.baseline(name, in_each_split(array), controls.outputs) for name, array in at_hand.items()]
    lacking = ", or on ".join(name for name in simpler if name not in at_hand)
    remark = f"What was recorded allows no comparison with a probe on {lacking}." if lacking else None

    selectivity = []
    if TYPES in activations.recording:
        train_types, _, heldout_types = (split.features.astype(str).tolist() for split in in_each_split(TYPES))
        selectivity = controls.selectivity_over([*train_types, *heldout_types], controls.fitting, controls.testing)
    names = [layer.name for layer in model.layers]
    verdict = verdict_of(folder, controls, permutations, baselines, selectivity, remark=remark, layer_names=names)
    return _with_remark_on_permutations(verdict)
