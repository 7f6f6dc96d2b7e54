"""What probes are fitted to and tested on: a split's targets beside its activations."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl

from trimtab.core.errors import BadInput, listing
from trimtab.core.example import Example, Prompt
from trimtab.data.examples import examples_of
from trimtab.methods.probes import Labelled, Task
from trimtab.stages.activations import Activations, Capture, column, shards_of
from trimtab.stages.model import Model
from trimtab.stages.stage_context import StageContext

_MOST_CLASSES = 200


def task_of(train: pl.DataFrame, numbers: Sequence[str] | None) -> Task:
    if numbers:
        return Task(tuple(numbers), numeric=True)
    names = train["target"].drop_nulls().unique().sort().to_list() or ["false", "true"]
    if not 2 <= len(names) <= _MOST_CLASSES:
        raise BadInput(
            f"A probe takes 2 to {_MOST_CLASSES} classes, and the train split has {len(names)}: {listing(names, 5)}. "
            "For numbers, name their columns under `data.targets`."
        )
    return Task(tuple(names))


@dataclass(frozen=True)
class ProbeDataset:
    """Some of a split's rows."""

    table: pl.DataFrame
    task: Task
    activations: Activations | None = None
    limit: int | None = None

    @cached_property
    def kept(self) -> np.ndarray:
        return np.sort(np.random.default_rng(0).permutation(self.table.height)[: self.limit])

    @cached_property
    def rows(self) -> pl.DataFrame:
        return self.table[self.kept]

    @cached_property
    def examples(self) -> list[Example]:
        return examples_of(self.rows)

    @property
    def groups(self) -> list[str]:
        return self.rows["group"].to_list()

    @property
    def classes(self) -> list[str]:
        return self.rows["target"].fill_null(self.rows["label"].cast(pl.String)).to_list()

    @cached_property
    def targets(self) -> np.ndarray:
        """A class that the train split lacks is -1, which no probe predicts."""
        if self.task.numeric:
            return np.array([json.loads(numbers) for numbers in self.rows["target"]])
        index = {name: i for i, name in enumerate(self.task.names)}
        return np.array([index.get(name, -1) for name in self.classes])

    @property
    def texts(self) -> list[str]:
        """What the label is about."""
        return [e.reply[slice(*e.span)] if e.span else f"{e.prompt.text} {e.reply}".strip() for e in self.examples]

    def at(self, layer: int, position: str) -> Labelled:
        assert self.activations
        return Labelled(self.activations.at(layer, position)[self.kept], self.targets)

    def read(self, ctx: StageContext, model: Model, how: Capture, position: str | None = None) -> Labelled:
        """At the one layer that `how` names, by a pass of its own."""
        return Labelled(read_layer(ctx, model, examples_of(self.table), how, position)[self.kept], self.targets)


def read_layer(
    ctx: StageContext, model: Model, examples: Sequence[Example], how: Capture, position: str | None
) -> np.ndarray:
    index = how.reading.positions.index(position) if position else 0
    return column(shards_of(ctx, model, examples, how), f"layer.{how.layers[0]}")[:, index]


def to_predict(example: Example) -> tuple[Prompt, str]:
    """The prompt and the reply to predict. A bare prompt is taken as a plain text."""
    return (example.prompt, example.reply) if example.reply else (Prompt("", chat=False), example.prompt.text)
