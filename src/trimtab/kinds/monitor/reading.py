"""Conversations as a monitor reads them. Each pass of the model over them is cached."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.errors import BadInput
from trimtab.core.example import Example, Prompt, Turns, as_plain
from trimtab.core.hashing import Hashed
from trimtab.core.result import Result
from trimtab.methods.monitors import MonitorHeads
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.context_length import require_room, token_counts
from trimtab.stages.model import Model
from trimtab.stages.overlapping import overlapped
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from trimtab.backends.exact.watching import Watched

_CHARACTERS_AT_ONCE = 40_000
_REPLY_TOKENS = 24


def _as_users_turn(example: Example) -> Example:
    """A text with no chat template becomes something that the user says. Any other example is left as it is."""
    if example.prompt.chat:
        return example
    return replace(example, prompt=Prompt(example.reply), reply="")


_Text = tuple[Prompt, str, Sequence[int] | None]
"""A prompt, its reply, and which of the tokens that are read are wanted, if not all."""


def _chunks(examples: Sequence[Example], kept: Sequence[Sequence[int]] | None) -> Iterator[Hashed[_Text]]:
    """The examples' texts, in chunks that are each cached by themselves."""
    chunk: list[_Text] = []
    characters = 0
    for index, example in enumerate(examples):
        chunk.append((example.prompt, example.reply, kept[index] if kept else None))
        characters += len(as_plain(example).reply)
        if characters > _CHARACTERS_AT_ONCE:
            yield Hashed(chunk)
            chunk, characters = [], 0
    if chunk:
        yield Hashed(chunk)


@stage(Arrays, role="prepare", cache=True)
def token_values(
    ctx: StageContext,
    folder: Path,
    model: Model,
    texts: Hashed[_Text],
    layers: Sequence[int],
    turns: Turns,
    heads: Sequence[MonitorHeads] | None,
    edit: Edit,
) -> Result:
    """What a monitor's `heads` give at each token that is read, or with no heads, the activations there.

    The artifact has an array for each layer, with all texts' tokens end to end, and `lengths` to cut it by. `totals`
    has each text's length with the tokens that are not read.
    """
    from trimtab.backends.exact.watching import projections, readings, watched

    engine = model.engine(ctx)
    encoded = []
    for prompt, reply, kept in texts.items:
        text = watched(engine.encoder, prompt, reply, turns, edit)
        encoded.append(text if kept is None else replace(text, read=[text.read[index] for index in kept]))
    if heads is None:
        by_text = ctx.in_main_thread(lambda: readings(engine, encoded, layers, edit=edit))
    else:
        modules = ctx.in_main_thread(lambda: [own.module(engine.device) for own in heads])
        by_text = ctx.in_main_thread(lambda: projections(engine, encoded, layers, modules, edit))
    joined = np.concatenate(by_text, axis=1)
    if not np.isfinite(joined).all():
        raise BadInput("The model's activations are not finite. Try `dtype: bfloat16` or `float32`.")
    lengths = np.array([values.shape[1] for values in by_text])
    by_layer = {str(layer): values for layer, values in zip(layers, joined, strict=True)}
    return keep(folder, lengths=lengths, totals=np.array([len(text.ids) for text in encoded]), **by_layer)


@dataclass(frozen=True)
class TokenValues:
    """What was read from some texts. It stays on disk until a layer is asked for."""

    chunks: Sequence[Arrays]

    @property
    def totals(self) -> list[int]:
        """How many tokens each text has, read or not."""
        return [total for chunk in self.chunks for total in chunk["totals"].tolist()]

    def at(self, layer: int) -> list[np.ndarray]:
        """For each text, an array with a row for each token that was read."""
        texts = []
        for chunk in self.chunks:
            boundaries = np.cumsum(chunk["lengths"])[:-1]
            texts += np.split(chunk[str(layer)], boundaries)
        return texts


@dataclass(frozen=True)
class Reader:
    """Puts examples into the form that a monitor reads, and runs the model on them."""

    ctx: StageContext
    model: Model
    turns: Turns
    plain: bool
    """Whether everything is read as a text with no chat template."""
    edit: Edit = ORIGINAL
    """The edit that the model has while it replies and reads."""

    def answered(self, examples: Sequence[Example]) -> list[Example]:
        """The examples, with the model's own reply wherever they have none."""
        prompts = list(dict.fromkeys(example.prompt for example in examples if not example.reply))
        if not prompts:
            return list(examples)
        (replies,) = CachedModel(self.ctx, self.model).replies(prompts, [self.edit], _REPLY_TOKENS)
        reply_to = {prompt: reply.text for prompt, reply in zip(prompts, replies, strict=True)}
        return [replace(example, reply=example.reply or reply_to[example.prompt]) for example in examples]

    def require_answerable(self, examples: Sequence[Example]) -> None:
        """Refuse examples for which `answered` would fail."""
        prompts = [example.prompt for example in examples if not example.reply]
        require_room(self.ctx, self.model, "monitor", prompts, _REPLY_TOKENS)

    def require_readable(self, examples: Sequence[Example]) -> None:
        """Refuse examples that cannot be made `ready`, or whose turns the chat template rejects.

        A conversation may be longer than the context, since it is read in windows.
        """
        if self.plain:
            return
        if self.turns != "user":
            self.require_answerable(examples)
        conversations = [(example.prompt, example.reply) for example in examples if example.prompt.history]
        if conversations:
            token_counts(self.ctx, self.model, Hashed(conversations))

    def ready(self, examples: Sequence[Example]) -> list[Example]:
        """The examples in the form in which they are read."""
        if self.plain:
            return [as_plain(example) for example in examples]
        if self.turns == "user":
            return [_as_users_turn(example) for example in examples]
        # A scan will see replies, so the threshold must be set on texts that have them.
        return self.answered(examples)

    def watched(self, example: Example) -> "Watched":
        """The tokens of an example that is `ready`, and which of them are read."""
        from trimtab.backends.exact.watching import watched

        return watched(self.model.encoder(self.ctx), example.prompt, example.reply, self.turns)

    def read(
        self,
        examples: Sequence[Example],
        layers: Sequence[int],
        heads: Sequence[MonitorHeads] | None = None,
        kept: Sequence[Sequence[int]] | None = None,
    ) -> TokenValues:
        """What the `heads` give at each token of these examples, or with no heads, the activations.

        `kept` narrows each example to some of the tokens that are read, by their indices among those.
        """
        calls = [
            (self.model, chunk, layers, self.turns, heads, self.edit) for chunk in _chunks(self.ready(examples), kept)
        ]
        return TokenValues(overlapped(self.ctx, token_values, calls, "Reading conversations"))
