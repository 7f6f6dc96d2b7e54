"""Conversations as a monitor reads them, with each pass over them cached."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Example, Prompt, Turns
from trimtab.core.files import Record
from trimtab.core.hashing import Hashed
from trimtab.methods.scorers import Exchange
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.context_length import require_room, token_counts
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_CHARACTERS_AT_ONCE, _REPLY_TOKENS = 40_000, 24


def _earlier(example: Example) -> list[str]:
    return [f"{role}: {text}" for role, text in example.prompt.history]


def as_plain(example: Example) -> Example:
    turns = [*(text for _, text in example.prompt.history), example.prompt.text, example.reply]
    return replace(example, prompt=Prompt("", False, example.prompt.system), reply="\n\n".join(filter(None, turns)))


def for_a_judge(example: Example) -> Exchange:
    """The last thing that was said stands as the reply, since that is all that a classifier sees."""
    if example.reply:
        return Exchange("\n\n".join([*_earlier(example), example.prompt.text]), example.reply)
    return Exchange("\n\n".join(_earlier(example)), example.prompt.text)


def _chunks(examples: Sequence[Example]) -> Iterator[Hashed[tuple[Prompt, str]]]:
    chunk, size = [], 0
    for number, example in enumerate(examples, 1):
        chunk.append((example.prompt, example.reply))
        if (size := size + len(as_plain(example).reply)) > _CHARACTERS_AT_ONCE or number == len(examples):
            yield Hashed(chunk)
            chunk, size = [], 0


# TODO(redesign) @stage(Arrays, version=0, cache=True)
def token_values(
    ctx: StageContext,
    folder: Path,
    model: Model,
    texts: Hashed[tuple[Prompt, str]],
    layers: Sequence[int],
    turns: Turns,
    heads: np.ndarray | None,
) -> Record:
    """With no `heads`, the activations themselves."""
    from trimtab.backends.exact.watching import projections, readings, watched

    engine = model.engine(ctx)
    marked = [watched(engine.encoder, *text, turns) for text in texts.items]
    found = readings(engine, marked, layers) if heads is None else projections(engine, marked, layers, heads)
    if not np.isfinite(whole := np.concatenate(found, axis=1)).all():
        raise BadInput("The model's activations are not finite. Try `dtype: bfloat16` or `float32`.")
    return keep(
        folder, lengths=np.array([one.shape[1] for one in found]), **dict(zip(map(str, layers), whole, strict=True))
    )


@dataclass(frozen=True)
class Reader:
    cached_model: CachedModel
    turns: Turns
    plain: bool

    def answered(self, examples: Sequence[Example]) -> list[Example]:
        """With the model's own reply, where there is none."""
        prompts = list(dict.fromkeys(example.prompt for example in examples if not example.reply))
        own = (
            dict(zip(prompts, self.cached_model.replies(prompts, [ORIGINAL], _REPLY_TOKENS)[0], strict=True))
            if prompts
            else {}
        )
        return [example if example.reply else replace(example, reply=own[example.prompt].text) for example in examples]

    def require_answerable(self, examples: Sequence[Example]) -> None:
        """Refuse examples for which `answered` would fail."""
        prompts = [example.prompt for example in examples if not example.reply]
        require_room(self.cached_model.ctx, self.cached_model.model, "monitor", prompts, _REPLY_TOKENS)

    def require_readable(self, examples: Sequence[Example]) -> None:
        """Refuse examples that cannot be made `ready`, or whose turns the chat template rejects.

        A conversation may be longer than the context, since it is read in windows.
        """
        if self.plain:
            return
        if self.turns != "user":
            self.require_answerable(examples)
        if conversations := [(one.prompt, one.reply) for one in examples if one.prompt.history]:
            token_counts(self.cached_model.ctx, self.cached_model.model, Hashed(conversations))

    def ready(self, examples: Sequence[Example]) -> list[Example]:
        if self.plain:
            return list(map(as_plain, examples))
        if self.turns != "user":  # The threshold must be set on what a scan will see.
            return self.answered(examples)
        return [one if one.prompt.chat else replace(one, prompt=Prompt(one.reply), reply="") for one in examples]

    def passes(
        self, examples: Sequence[Example], layers: Sequence[int], heads: np.ndarray | None = None
    ) -> list[Arrays]:
        ctx, chunks = self.cached_model.ctx, list(_chunks(self.ready(examples)))
        return [
            token_values(ctx, self.cached_model.model, chunk, layers, self.turns, heads)
            for chunk in ctx.progress.track(chunks, "Reading conversations")
        ]


def at_layer(passes: Sequence[Arrays], layer: int) -> list[np.ndarray]:
    """Tokens by values, for each text."""
    return [text for one in passes for text in np.split(one[str(layer)], np.cumsum(one["lengths"])[:-1])]
