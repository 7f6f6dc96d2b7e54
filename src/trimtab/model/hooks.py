"""Apply an edit to a plain transformers model, for as long as a `with` block lasts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from trimtab.core.edit import ORIGINAL, Edit, Gate, Place
from trimtab.core.errors import BadInput
from trimtab.model.interventions import BatchIndex, Interventions
from trimtab.model.layout import HookPoint, Layout, activations_of, with_activations
from trimtab.model.positions import Positions


def register_hook(layout: Layout, point: HookPoint, hook: Callable[[Any], Any]) -> RemovableHandle:
    """Call `hook` on a module's input or output. If the hook returns a value, that value takes its place."""
    module = layout.decoder.get_submodule(point.module)
    if point.output:
        return module.register_forward_hook(lambda _module, _args, output: hook(output))
    return module.register_forward_pre_hook(lambda _module, args: hook(args))


def edited_value(interventions: Interventions, place: Place, batch: BatchIndex, value: Any) -> Any:
    """A module's input or output after the edits at its place."""
    activations = activations_of(value)
    stream = activations
    if stream.ndim == 2:  # Llama 4's experts give their output as one list of tokens.
        stream = stream.view(*batch.positions.shape, -1)
    edited = interventions(place, stream, batch)
    return with_activations(value, edited.view_as(activations))


class _EditHooks:
    """The hooks of one edit. They follow the model's calls, in order to tell a prompt's tokens from its reply's."""

    def __init__(self, layout: Layout, edit: Edit, prompt_length: int | None, first_token: int | None) -> None:
        self._layout = layout
        self._edit = edit
        self._prompt_length = prompt_length
        self._positions = Positions.of(layout.config)
        self._per_position = any(step.per_position for step in edit.steps)
        self._needs_prompt = bool(edit.gate) or any(step.scope != "all" for step in edit.steps)
        self._first_token = first_token if self._per_position else None
        # A row's index into these is 1 if the edit acts on the row, and 0 if its gate does not fire.
        self.interventions = Interventions.from_edits([ORIGINAL, edit], layout)

        self._batch: BatchIndex | None = None
        self._evaluating_gate = False
        self._uncached_prompt: Tensor | None = None
        self._cached_prompt: Tensor | None = None
        self._cached_length = 0

    def _gate_fires(
        self, gate: Gate, args: Any, options: dict[str, Any], prompt_end: Bool[Tensor, "rows length"]
    ) -> Bool[Tensor, " rows"]:
        """Evaluate the gate in an unedited pass of its own, since the edit may act below the gate's layer."""
        (point,) = (point for point in self._layout.hook_points if point.place == gate.layer)
        no_cache = {name: None for name in ("cache", "past_key_values") if name in options} | {"use_cache": False}
        seen: list[Any] = []
        self._evaluating_gate = True
        try:
            with register_hook(self._layout, point, seen.append), torch.no_grad():
                self._layout.model.base_model(*args, **options | no_cache)
        finally:
            self._evaluating_gate = False
        stream = activations_of(seen[0])
        last_states = stream[prompt_end.to(stream.device)].float().cpu().numpy()
        return torch.tensor(gate.fires(last_states))

    def _check_prompt(self, given: Tensor, at_start: Bool[Tensor, "rows length"], *, cached: bool) -> None:
        """Refuse a prompt on which the edit would act at other tokens than those that it was evaluated on."""
        if self._first_token is not None and given.ndim == 2 and (given[at_start] != self._first_token).any():
            raise BadInput(
                "This edit was evaluated on prompts that start with the tokenizer's `bos_token`. Put it first."
            )
        previous = self._uncached_prompt
        self._uncached_prompt = None if cached else given
        grew_by_a_token = previous is not None and not cached and torch.equal(given[:, :-1], previous)
        if grew_by_a_token and self._needs_prompt and self._prompt_length is None:
            raise BadInput("This edit tells a prompt from its reply by the cache, so generate with `use_cache=True`.")

    def _reply_length(self, given: Tensor) -> int:
        """How many of the last tokens of a call with nothing cached are a reply that is under way.

        That is usually none. But when a reply grows past a rotary limit, Phi-3 drops its cache and runs it all again.
        """
        prompt = self._cached_prompt
        length = given.shape[1]
        if prompt is None or length != self._cached_length + 1 or not self._positions.changes_at(length):
            return 0
        if not torch.equal(given[:, : prompt.shape[1]].cpu(), prompt):
            return 0
        return length - prompt.shape[1]

    def _real_tokens(self, mask: Any, rows: int, length: int) -> Int[Tensor, "rows length"]:
        """1 at each token that is not padding, the cached ones included."""
        if isinstance(mask, Tensor) and mask.ndim == 2:
            return mask.long().cpu()
        if mask is not None and (self._needs_prompt or self._per_position):
            raise BadInput("This edit must know where each prompt lies, so it needs a plain 2-D attention mask.")
        return torch.ones(rows, length, dtype=torch.long)

    def before_call(self, _module: Any, args: Any, options: dict[str, Any]) -> None:
        """Index a call's tokens. A call with nothing cached is a prompt, and calls that continue it are its reply."""
        if self._evaluating_gate:
            return
        candidates = (*args[:1], options.get("input_ids"), options.get("inputs_embeds"))
        given = next(candidate for candidate in candidates if candidate is not None)
        rows, length = given.shape[:2]
        cache = options.get("cache", options.get("past_key_values"))
        cached_length = 0 if cache is None else cache.get_seq_length()
        real = self._real_tokens(options.get("attention_mask"), rows, cached_length + length)
        positions = (real.cumsum(1) - 1)[:, -length:]
        last_position = real.sum(1, keepdim=True) - 1
        edit_of_row = torch.ones(rows, dtype=torch.long)

        if cached_length:
            if self._needs_prompt and (length > 1 or self._batch is None):
                raise BadInput("This edit tells a prompt from its reply, so a prompt cannot go on from a cache.")
            in_reply = torch.ones_like(positions, dtype=torch.bool)
            if self._batch and self._edit.gate:
                edit_of_row = self._batch.edit_of_row
        elif self._batch and (reply_length := self._reply_length(given)):
            in_reply = positions >= last_position - reply_length
            edit_of_row = self._batch.edit_of_row
        else:
            self._cached_prompt = None if cache is None else given.cpu()
            self._check_prompt(given.cpu(), (positions == 0) & real.bool(), cached=cache is not None)
            prompt_end = last_position if self._prompt_length is None else self._prompt_length - 1
            in_reply = positions >= prompt_end
            if self._edit.gate:
                at_prompt_end = (positions == prompt_end) & real.bool()
                edit_of_row = self._gate_fires(self._edit.gate, args, options, at_prompt_end).long()
        self._batch = BatchIndex(positions, in_reply, edit_of_row)
        self._cached_length = cached_length + length

    def edited(self, place: Place, value: Any) -> Any:
        """A module's input or output after the edit."""
        if self._evaluating_gate or self._batch is None:
            return value
        return edited_value(self.interventions, place, self._batch, value)


@contextmanager
def applied(
    layout: Layout, edit: Edit, prompt_length: int | None = None, first_token: int | None = None
) -> Iterator[Any]:
    """Give the layout's model with an edit applied by hooks, which are removed when the `with` block ends.

    Give `prompt_length` for one pass over a prompt and its reply together. With `first_token`, an edit that has a
    vector for each position refuses a prompt that starts with another token.
    """
    hooks = _EditHooks(layout, edit, prompt_length, first_token)
    with ExitStack() as handles:
        handles.enter_context(layout.model.base_model.register_forward_pre_hook(hooks.before_call, with_kwargs=True))
        for point in layout.hook_points:
            if point.edited and point.place in hooks.interventions:
                handles.enter_context(register_hook(layout, point, partial(hooks.edited, point.place)))
        yield layout.model
