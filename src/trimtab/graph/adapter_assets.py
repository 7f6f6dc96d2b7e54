"""What the sections that train an adapter declare alike."""

from collections.abc import Iterator

from trimtab.evaluate.adapter_evidence import adapter_canary
from trimtab.graph.asset import Asset, fields
from trimtab.graph.call import call
from trimtab.graph.replay import Comparison, Replay, compared
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import SAVING_CANARIES
from trimtab.train.fit import Adapter

ADAPTER_FIELDS = fields("samples", "steps", "reply_tokens", "parameters", "first_loss", "last_loss")


def canary_of(key: str, shared: SharedAssets, adapter: Asset, verdict: Asset) -> Asset:
    about = "The adapter's log-probabilities of a few replies. Each nightly run measures them again, to notice drift."
    return Asset(
        f"{key}_canary", call(adapter_canary, shared.model, adapter, verdict), about, doing=SAVING_CANARIES, gpu=True
    )


def trained_again(adapter: Asset[Adapter], replay: Replay) -> Iterator[Comparison]:
    """The verdict is replayed on the stored adapters. This shows that the training which made them repeats too."""
    stored, again = replay.stored(adapter).result, replay.again(adapter.make).result
    tolerance = replay.tolerances.kl * stored.first_loss
    yield compared(f"The last training loss of `{adapter.name}`", stored.last_loss, again.last_loss, tolerance)
