"""Forward passes that take gradients, on a plain transformers model and under any edit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from trimtab.backends.exact.attention import without_cudnn
from trimtab.core.edit import Place
from trimtab.core.progress import Progress
from trimtab.model.families import Family
from trimtab.model.hooks import edited_value, register_hook
from trimtab.model.interventions import BatchIndex, Interventions
from trimtab.model.layout import Layout, activations_of, execution_device
from trimtab.model.tokens import Tokens
from trimtab.train.memory import tokens_that_fit

_LOGIT_ROWS = 1024
"""The positions that are unembedded at once, in a pass that is too long to keep its activations."""

Conditions = Callable[[], AbstractContextManager[Any]]
Reader = Callable[[Any], None]


class _AllRead(Exception):
    """Ends a pass once its last layer has been read."""


@dataclass(frozen=True)
class Padded(BatchIndex):
    """Sequences that are padded on the right. No token attends to what follows it, so they need no mask."""

    ids: Int[Tensor, "rows length"]
    predictors: Int[Tensor, " tokens"]
    """In the flattened rows, the position that predicts each reply token."""
    targets: Int[Tensor, " tokens"]
    """The reply tokens, laid end to end."""

    @classmethod
    def of(cls, sequences: Sequence[Tokens], edit_of_row: Sequence[int], device: torch.device) -> "Padded":
        ids = pad_sequence([torch.tensor(sequence.without_last().ids) for sequence in sequences], batch_first=True)
        rows, length = ids.shape
        positions = torch.arange(length).expand(rows, length)
        prompt_ends = torch.tensor([sequence.prompt_length - 1 for sequence in sequences])
        predictors = [row * length + index for row, sequence in enumerate(sequences) for index in sequence.predictors]
        return cls(
            positions=positions.to(device),
            in_reply=(positions >= prompt_ends[:, None]).to(device),
            edit_of_row=torch.tensor(edit_of_row).to(device),
            ids=ids.to(device),
            predictors=torch.tensor(predictors).to(device),
            targets=torch.tensor([token for sequence in sequences for token in sequence.reply]).to(device),
        )


class TrainableModel:
    """A model that objectives run. It must be the trainer's own, and not one that a backend has patched.

    Dropout stays off. A half-precision model computes in that precision, while the tensors that are trained, and their
    optimiser's state, stay in float32.
    """

    def __init__(
        self, model: Any, family: Family | None = None, pass_tokens: int | None = None, progress: Progress | None = None
    ) -> None:
        self.layout = Layout(model.eval(), family)
        if getattr(self.layout.config, "attn_logit_softcapping", None):  # The fused kernel would leave the cap out.
            self.layout.decoder.set_attn_implementation("eager")
        self.device = execution_device(model.get_input_embeddings())
        self.dtype: torch.dtype = model.get_input_embeddings().weight.dtype
        self.pass_tokens = pass_tokens or tokens_that_fit(self.layout)
        """The most tokens whose activations a pass keeps. A longer pass computes them again for its gradient."""
        self.progress = progress or Progress()

    def reply_logprobs(
        self, sequences: Sequence[Tokens], edits: Interventions | None = None, edit_of_row: Sequence[int] = ()
    ) -> Float[Tensor, " tokens"]:
        """The log-probability of each reply token, in one pass. By default, every row gets the first of the edits."""
        batch = Padded.of(sequences, edit_of_row or [0] * len(sequences), self.device)
        with self._autocast():
            states = self._normed(batch, edits).flatten(0, 1)[batch.predictors]
            if not self._recomputes(batch):
                return self._logprobs(states, batch.targets)
            chunks = zip(states.split(_LOGIT_ROWS), batch.targets.split(_LOGIT_ROWS), strict=True)
            return torch.cat([checkpoint(self._logprobs, *chunk, use_reentrant=False) for chunk in chunks])

    def reply_distributions(
        self, sequences: Sequence[Tokens], edits: Interventions | None = None
    ) -> Float[Tensor, "tokens vocabulary"]:
        """The log-probability, in float32, of every token where a reply token is predicted."""
        batch = Padded.of(sequences, [0] * len(sequences), self.device)
        with self._autocast():
            states = self._normed(batch, edits).flatten(0, 1)[batch.predictors]
            return self.layout.logits(states).log_softmax(-1, dtype=torch.float32)

    def states(
        self, sequences: Sequence[Tokens], layers: Sequence[int], edits: Interventions | None = None
    ) -> Float[Tensor, "layers tokens width"]:
        """The residual stream, in float32, where each reply token is predicted. The later blocks are not run."""
        batch = Padded.of(sequences, [0] * len(sequences), self.device)
        read: dict[Place, Tensor] = {}

        def keep(layer: Place, value: Any) -> None:
            stream = activations_of(value).flatten(0, 1)
            read[layer] = stream[batch.predictors.to(stream.device)].to(self.device, torch.float32)
            if layer == max(layers):
                raise _AllRead

        with self._autocast(), suppress(_AllRead):
            self._normed(batch, edits, {layer: partial(keep, layer) for layer in layers})
        return torch.stack([read[layer] for layer in layers])

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, self.dtype) if self.dtype != torch.float32 else nullcontext()

    def _recomputes(self, batch: Padded) -> bool:
        return torch.is_grad_enabled() and batch.ids.numel() > self.pass_tokens

    def _normed(
        self, batch: Padded, edits: Interventions | None, readers: Mapping[Place, Reader] | None = None
    ) -> Float[Tensor, "rows length width"]:
        """Run the model up to its final norm. Each reader is called with its layer's stream, after any edit there."""
        conditions = partial(self._conditions, edits, batch)
        self.progress.forward_tokens += batch.ids.numel()
        with ExitStack() as stack:
            stack.enter_context(conditions())
            if self._recomputes(batch):
                stack.enter_context(self._checkpointed_blocks(conditions))
            for point in self.layout.hook_points:
                if readers and point.place in readers:
                    stack.enter_context(register_hook(self.layout, point, readers[point.place]))
            return self.layout.decoder(input_ids=batch.ids, use_cache=False).last_hidden_state.to(self.device)

    def _logprobs(
        self, normed: Float[Tensor, "tokens width"], targets: Int[Tensor, " tokens"]
    ) -> Float[Tensor, " tokens"]:
        logits = self.layout.logits(normed).float()
        return -torch.nn.functional.cross_entropy(logits, targets, reduction="none")

    @contextmanager
    def _conditions(self, edits: Interventions | None, batch: Padded) -> Iterator[None]:
        """What a block must find whenever it runs on this batch: the edits' hooks, and the same attention kernel."""

        def edited(place: Place, value: Any) -> Any:
            assert edits is not None
            with torch.autocast(self.device.type, enabled=False):  # Edits are applied in float32.
                return edited_value(edits, place, batch, value)

        with ExitStack() as stack:
            stack.enter_context(without_cudnn())  # Nearly every pass has a new shape, for which it would build a plan.
            for point in self.layout.hook_points:
                if edits is not None and point.edited and point.place in edits:
                    stack.enter_context(register_hook(self.layout, point, partial(edited, point.place)))
            yield

    @contextmanager
    def _checkpointed_blocks(self, conditions: Conditions) -> Iterator[None]:
        """Keep only each block's input, and run the block again in the backward pass, under this pass's conditions.

        By then the hooks of this pass are gone, and other passes may have run under other edits.
        """
        run = partial(checkpoint, use_reentrant=False, context_fn=lambda: (nullcontext(), conditions()))

        def switch(on: bool) -> None:
            for block in self.layout.blocks:
                # transformers checkpoints only a block that is training. Its parts, with their dropout, are not.
                block.training = block.gradient_checkpointing = on
                block._gradient_checkpointing_func = run if on else None

        switch(True)
        try:
            yield
        finally:
            switch(False)
