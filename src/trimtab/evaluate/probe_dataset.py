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
    """What a probe must predict: the columns that `numbers` names, or else the classes of the train split."""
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
    """The rows of a split, or a fixed random sample of them, with the targets that a probe must predict."""

    table: pl.DataFrame
    """All of the split's rows."""
    task: Task
    activations: Activations | None = None
    """The whole split's cached activations. Only `at` needs them."""
    limit: int | None = None
    """The size of the sample. With None, every row is used."""

    @cached_property
    def kept(self) -> np.ndarray:
        """The indices in `table` of the rows that are used."""
        shuffled = np.random.default_rng(0).permutation(self.table.height)
        return np.sort(shuffled[: self.limit])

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
        """The name of each row's class. Rows that have only a truth value are of the class `true` or `false`."""
        truth_values = self.rows["label"].cast(pl.String)
        return self.rows["target"].fill_null(truth_values).to_list()

    @cached_property
    def targets(self) -> np.ndarray:
        """Each row's numbers, or the index of its class.

        A class that the train split lacks has the index -1, which no probe predicts.
        """
        if self.task.numeric:
            return np.array([json.loads(numbers) for numbers in self.rows["target"]])
        index_of = {name: index for index, name in enumerate(self.task.names)}
        return np.array([index_of.get(name, -1) for name in self.classes])

    @property
    def texts(self) -> list[str]:
        """The text that each row's label is about."""
        return [_labelled_text(example) for example in self.examples]

    def at(self, layer: int, position: str) -> Labelled:
        """The cached activations at one layer and position, with the targets."""
        assert self.activations
        return Labelled(self.activations.at(layer, position)[self.kept], self.targets)

    def read(self, ctx: StageContext, model: Model, how: Capture, position: str | None = None) -> Labelled:
        """Run the model on the rows, and give the activations at the one layer that `how` names, with the targets."""
        features = read_layer(ctx, model, examples_of(self.table), how, position)
        return Labelled(features[self.kept], self.targets)


def _labelled_text(example: Example) -> str:
    if example.span:
        start, end = example.span
        return example.reply[start:end]
    return f"{example.prompt.text} {example.reply}".strip()


def read_layer(
    ctx: StageContext, model: Model, examples: Sequence[Example], how: Capture, position: str | None
) -> np.ndarray:
    """The examples' activations at the one layer that `how` names. With no `position`, the first one is read."""
    index = how.reading.positions.index(position) if position else 0
    shards = shards_of(ctx, model, examples, how)
    return column(shards, f"layer.{how.layers[0]}")[:, index]


def to_predict(example: Example) -> tuple[Prompt, str]:
    """The prompt, and the reply whose tokens the model must predict. A prompt with no reply is taken as plain text."""
    if example.reply:
        return example.prompt, example.reply
    return Prompt("", chat=False), example.prompt.text
