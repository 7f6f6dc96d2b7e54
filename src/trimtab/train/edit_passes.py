"""Passes that take the gradients of several edits. No weight is trained, so the engine can run them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.scoring import OriginalDistributions, ScoringBatch, scoring_batches, target_logprobs
from trimtab.backends.exact.traced_model import ActivationEditor
from trimtab.model.tokens import Tokens


@torch.no_grad()
def token_states(
    engine: Engine, sequences: Sequence[Tokens], layer: int
) -> tuple[Float[Tensor, "firsts width"], Float[Tensor, "tokens width"]]:
    """The unedited stream at first tokens and at all others, on the CPU. A token that sequences share counts once."""
    firsts, others = [], []
    for packed in engine.lay_out(sequences):
        stream = engine.forward(engine.inputs(packed), [layer])[layer].flatten(0, 1).float().cpu()
        firsts += [stream[path[0]] for path in packed.paths.values()]
        others.append(stream[torch.cat([path[1:] for path in packed.paths.values()]).unique()])
    return torch.stack(firsts), torch.cat(others)


class _Resumable:
    """A batch that has been run without any edit as far as a layer."""

    @torch.no_grad()
    def __init__(self, engine: Engine, batch: ScoringBatch, layer: int, for_kl: bool) -> None:
        self.batch = batch
        self._engine, self._layer = engine, layer
        self._inputs = engine.inputs(batch.packed)
        streams = engine.forward(self._inputs, {layer, engine.depth} if for_kl else {layer})
        self._entering = streams[layer]
        self.original: OriginalDistributions | None = None
        if for_kl:
            self.original = OriginalDistributions(engine, streams[engine.depth].flatten(0, 1)[batch.predictors])

    def states(self, edits: ActivationEditor, chosen: Sequence[int]) -> Float[Tensor, "chosen predictors width"]:
        """The last layer at the positions that predict reply tokens, under each of the chosen edits."""
        engine = self._engine
        inputs = self._inputs.repeated(len(chosen))
        inputs = replace(inputs, edit_of_row=torch.tensor(chosen).to(engine.device)[inputs.edit_of_row])
        resume = (self._layer, self._entering.repeat(len(chosen), 1, 1))
        last_layer = engine.forward(inputs, [engine.depth], edits, resume)[engine.depth].to(engine.device)
        return last_layer.reshape(len(chosen), -1, engine.width)[:, self.batch.predictors]


class SharedPass:
    """Sequences that several edits are run on. The blocks below the edits' layer run once, and take no gradient."""

    def __init__(self, engine: Engine, sequences: Sequence[Tokens], layer: int, *, for_kl: bool = False) -> None:
        self._engine = engine
        batches = scoring_batches(engine, sequences, small=True)
        self._parts = [_Resumable(engine, batch, layer, for_kl) for batch in batches]
        self._in_order = torch.cat([batch.columns for batch in batches]).argsort().to(engine.device)
        self._tokens = sum(batch.packed.ids.numel() for batch in batches)

    def divided(self, edits: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
        """These edits, in groups whose passes hold no more tokens than this. A group has at least one edit."""
        size = max(1, most_tokens // self._tokens)
        for start in range(0, len(edits), size):
            yield list(edits[start : start + size])

    def logprobs(self, edits: ActivationEditor, chosen: Sequence[int]) -> Float[Tensor, "chosen tokens"]:
        """The log-probability of each reply token, with the replies laid end to end."""
        by_part = [
            torch.stack([target_logprobs(self._engine, own, part.batch) for own in part.states(edits, chosen)])
            for part in self._parts
        ]
        return torch.cat(by_part, dim=1)[:, self._in_order]

    def kl(self, edits: ActivationEditor, chosen: Sequence[int]) -> Float[Tensor, "chosen tokens"]:
        """KL(original ‖ edited) at each reply token."""
        by_part = []
        for part in self._parts:
            assert part.original
            at_predictors = torch.stack([part.original.divergence(own) for own in part.states(edits, chosen)])
            by_part.append(at_predictors[:, part.batch.predictor_of_token])
        return torch.cat(by_part, dim=1)[:, self._in_order]
