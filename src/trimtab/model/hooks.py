"""Apply an edit to a plain transformers model, for as long as a `with` block lasts."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from trimtab.core.edit import ORIGINAL, Edit, Gate, Place
from trimtab.core.errors import BadInput
from trimtab.model.interventions import Interventions, Rows
from trimtab.model.layout import Layout, activations_of, holding
from trimtab.model.positions import Positions


class _Hooks:
    def __init__(self, layout: Layout, edit: Edit, prompt_length: int | None, first_token: int | None) -> None:
        self._layout, self._edit, self._prompt_length = layout, edit, prompt_length
        self._first_token = first_token if any(step.per_position for step in edit.steps) else None
        self._prompt: torch.Tensor | None = None
        self.interventions = Interventions([ORIGINAL, edit], layout)
        self._rows: Rows | None = None
        self._probing = False
        self._positions = Positions.of(layout.config)
        self._cached_prompt: torch.Tensor | None = None
        self._cached_length = 0
        self._by_prompt = bool(edit.gate) or any(step.scope != "all" for step in edit.steps)

    def _fires(self, gate: Gate, args: Any, options: dict[str, Any], last: torch.Tensor) -> torch.Tensor:
        """By a pass of its own, since the edit may act below the gate's layer."""
        seen, (tap,) = [], (tap for tap in self._layout.taps if tap.place == gate.layer)
        module, self._probing = self._layout.decoder.get_submodule(tap.module), True
        fresh = {name: None for name in ("cache", "past_key_values") if name in options} | {"use_cache": False}
        try:
            with module.register_forward_pre_hook(lambda _, given: seen.append(given[0])), torch.no_grad():
                self._layout.model.base_model(*args, **options | fresh)
        finally:
            self._probing = False
        return torch.tensor(gate.fires(seen[0][last.to(seen[0].device)].float().cpu().numpy()))

    def _refuse_a_wrong_prompt(self, given: torch.Tensor, first: torch.Tensor, *, cached: bool) -> None:
        if self._first_token is not None and given.ndim == 2 and (given[first] != self._first_token).any():
            raise BadInput(
                "This edit was evaluated on prompts that start with the tokenizer's `bos_token`. Put it first."
            )
        earlier, self._prompt = self._prompt, None if cached else given
        grown = earlier is not None and not cached and torch.equal(given[:, :-1], earlier)
        if grown and self._by_prompt and self._prompt_length is None:
            raise BadInput("This edit tells a prompt from its reply by the cache, so generate with `use_cache=True`.")

    def _reply_length(self, given: torch.Tensor) -> int:
        """How many of the last tokens of a call with nothing cached are a reply that is under way.

        That is usually none. But when a reply grows past a rotary limit, Phi-3 drops its cache and runs it all again.
        """
        prompt, length = self._cached_prompt, given.shape[1]
        if prompt is None or length != self._cached_length + 1 or not self._positions.changes_at(length):
            return 0
        return length - prompt.shape[1] if torch.equal(given[:, : prompt.shape[1]].cpu(), prompt) else 0

    def begin(self, _: Any, args: Any, options: dict[str, Any]) -> None:
        """A call with nothing cached is a prompt, and the calls that go on from its cache are its reply."""
        if self._probing:
            return
        given = next(x for x in (*args[:1], options.get("input_ids"), options.get("inputs_embeds")) if x is not None)
        cache, mask = options.get("cache", options.get("past_key_values")), options.get("attention_mask")
        (count, length), past = given.shape[:2], cache.get_seq_length() if cache is not None else 0
        real = torch.ones(count, past + length, dtype=torch.long)
        if isinstance(mask, torch.Tensor) and mask.ndim == 2:
            real = mask.long().cpu()
        elif mask is not None and (self._by_prompt or any(step.per_position for step in self._edit.steps)):
            raise BadInput("This edit must know where each prompt lies, so it needs a plain 2-D attention mask.")
        positions, acts = (real.cumsum(1) - 1)[:, -length:], torch.ones(count, dtype=torch.long)
        if past:
            if self._by_prompt and (length > 1 or self._rows is None):
                raise BadInput("This edit tells a prompt from its reply, so a prompt cannot go on from a cache.")
            in_reply = torch.ones_like(positions, dtype=torch.bool)
            acts = self._rows.edit_of_row if self._rows and self._edit.gate else acts
        elif self._rows and (replied := self._reply_length(given)):
            in_reply = positions >= real.sum(1, keepdim=True) - 1 - replied
            acts = self._rows.edit_of_row
        else:
            self._cached_prompt = None if cache is None else given.cpu()
            self._refuse_a_wrong_prompt(given.cpu(), (positions == 0) & real.bool(), cached=cache is not None)
            last = real.sum(1, keepdim=True) - 1 if self._prompt_length is None else self._prompt_length - 1
            in_reply = positions >= last
            if self._edit.gate:
                acts = self._fires(self._edit.gate, args, options, (positions == last) & real.bool()).long()
        self._rows, self._cached_length = Rows(positions, in_reply, acts), past + length

    def _edited(self, place: Place, value: Any) -> Any:
        if self._probing or self._rows is None:
            return value
        activations = activations_of(value)
        # Llama 4's experts give their output as one list of tokens.
        stream = activations.view(*self._rows.positions.shape, -1) if activations.ndim == 2 else activations
        return holding(value, self.interventions.apply(place, stream, self._rows).view_as(activations))

    def before(self, place: Place, _: Any, args: Any) -> Any:
        return self._edited(place, args)

    def after(self, place: Place, _: Any, args: Any, output: Any) -> Any:
        return self._edited(place, output)


@contextmanager
def applied(
    layout: Layout, edit: Edit, prompt_length: int | None = None, first_token: int | None = None
) -> Iterator[Any]:
    """`prompt_length` is for one pass over a prompt and its reply together. Positions count from `first_token`."""
    hooks = _Hooks(layout, edit, prompt_length, first_token)
    with ExitStack() as handles:
        handles.enter_context(layout.model.base_model.register_forward_pre_hook(hooks.begin, with_kwargs=True))
        for tap in (tap for tap in layout.taps if tap.edited and tap.place in hooks.interventions):
            module = layout.decoder.get_submodule(tap.module)
            register = module.register_forward_hook if tap.output else module.register_forward_pre_hook
            handles.enter_context(register(partial(hooks.after if tap.output else hooks.before, tap.place)))
        yield layout.model
