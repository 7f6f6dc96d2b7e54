"""An erasure study's assets, and all else that the pipeline needs to know about it.

An eraser acts at the chosen probe's layer, so a study with `erase` always has the probe's section too.
"""

from pathlib import Path

from trimtab.graph.asset import VERDICT_FIELDS, Asset, fields
from trimtab.graph.call import call
from trimtab.graph.estimate import Cost, DataSize
from trimtab.graph.kind import KindAssets, StudyKind
from trimtab.graph.needs import DataNeeds
from trimtab.graph.recorded import RecordedAssets
from trimtab.graph.shared import SharedAssets
from trimtab.kinds.erase import fit, recorded
from trimtab.kinds.erase.evaluate import erase_verdict
from trimtab.kinds.erase.loss import require_a_loss
from trimtab.kinds.erase.spec import Erasing
from trimtab.kinds.probe.kind import PROBE, ProbeAssets
from trimtab.methods.erasers import ERASERS

_PASSES_BESIDE_CONTROLS = 5
"""One half pass sizes the controls, and two whole ones measure the loss with the norms held."""
_ABOUT_THE_VERDICT = "Whether the concept is gone, and whether the model's loss rises more than under random subspaces."


def _on_a_recording(
    spec: Erasing, shared: RecordedAssets, probe: ProbeAssets, erasers: Asset[fit.Erasers]
) -> KindAssets:
    tested = {
        "model": shared.model,
        "probes": probe.probes,
        "erasers": erasers,
        "heldout": shared.heldout,
        "heldout_activations": shared.heldout_activations,
        "spec": spec,
    }
    losses = Asset(
        "network_losses",
        call(recorded.network_losses, **tested, train=shared.train, activations=shared.activations, seed=shared.seed),
        "The network's loss under each eraser and each random subspace. Arrays alone have none.",
        doing="Measuring what each erasure costs the network",
        gpu=True,
        replayed=False,
    )
    losses.require(recorded.require_a_loss, shared.model, shared.recording)
    select = {"select": shared.select, "select_activations": shared.select_activations}
    testing = call(recorded.recorded_erase_verdict, **tested, **select, losses=losses)
    return KindAssets(
        verdict=Asset(
            "erase_verdict",
            testing,
            _ABOUT_THE_VERDICT,
            doing="Testing the erasure on held-out rows",
            gpu=True,
            show=VERDICT_FIELDS,
        ),
        frozen=[],
        direction=None,
        canary=None,
        replay=lambda replay: recorded.eraser_fitted_again(replay, erasers, spec.method),
    )


def build(spec: Erasing, shared: SharedAssets) -> KindAssets:
    """Declare the erasers and their verdict."""
    probe: ProbeAssets = shared.section(PROBE)
    fitted_on = {
        "model": shared.model,
        "probes": probe.probes,
        "train": shared.train,
        "activations": shared.activations,
        "select": shared.select,
        "select_activations": shared.select_activations,
    }
    erasers = Asset(
        "erasers",
        call(
            fit.erasers, **fitted_on, methods=list(ERASERS), scrub=spec.scrub and not isinstance(shared, RecordedAssets)
        ),
        "Each way to remove the concept at the probe's layer, and a scrub of every layer.",
        doing="Fitting the edits that erase the concept",
        gpu=True,
        show=fields("methods"),
    )
    if isinstance(shared, RecordedAssets):
        return _on_a_recording(spec, shared, probe, erasers)
    testing = call(
        erase_verdict,
        **fitted_on,
        erasers=erasers,
        heldout=shared.heldout,
        heldout_activations=shared.heldout_activations,
        spec=spec,
        seed=shared.seed,
    )
    verdict = Asset(
        "erase_verdict",
        testing,
        _ABOUT_THE_VERDICT,
        doing="Testing the erasure on held-out rows",
        gpu=True,
        show=VERDICT_FIELDS,
    )
    verdict.require(require_a_loss, shared.model, probe.task, shared.heldout, spec)
    return KindAssets(verdict=verdict, frozen=[], direction=None, canary=None)


def estimate(spec: Erasing, size: DataSize) -> Cost:
    """The cost beyond that of the probe. Each pass goes through about half of the model's depth."""
    passes = (spec.random + _PASSES_BESIDE_CONTROLS) * spec.examples
    if spec.scrub:
        passes += size.depth * min(fit.SCRUB_EXAMPLES, size.examples["train"])
    return Cost(tokens=passes * size.example_tokens / 2)


ERASE = StudyKind(
    "erase",
    Erasing,
    build,
    title="Erasure",
    estimate=estimate,
    needs=lambda spec, study: DataNeeds(labels="any"),
    template=Path(__file__).with_name("section.html"),
    charts="trimtab.kinds.erase.charts",
)
