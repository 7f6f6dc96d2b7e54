"""What a monitor is fitted on: labelled examples as they stand and buried in long conversations, and ordinary chat."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trimtab.core.errors import BadInput
from trimtab.core.example import Example
from trimtab.evaluate.probe_device import fitting_device
from trimtab.kinds.monitor.contexts import Joined, Joiner, exchanges_of, tokens_of_parts
from trimtab.kinds.monitor.reading import Reader
from trimtab.kinds.monitor.spec import FitSettings
from trimtab.methods.monitors import POOLINGS, MonitorHeads
from trimtab.methods.monitors.fitting import fit_heads
from trimtab.stages.sets import TrainSplit

_CHARACTERS_PER_TOKEN = 4
_TOKENS_OF_AN_EXCHANGE = 64
"""The most that is fitted on of an ordinary exchange, so that long results of tools do not crowd out the rest."""
_BURIED_SHARE = 0.5
"""The most tokens that are buried in a conversation, as a share of its own."""


class TrainingExamples(NamedTuple):
    positives: list[Example]
    negatives: list[Example]
    ordinary: list[Example]


class _Passage(NamedTuple):
    """Some of the tokens that are read of a text, which have one label."""

    tokens: range
    label: bool


class _Text(NamedTuple):
    example: Example
    passages: list[_Passage]


def _sizes_of_exchanges(example: Example) -> list[float]:
    """About how many tokens each exchange has."""
    return [sum(len(text) for _, text in part.messages) / _CHARACTERS_PER_TOKEN for part in exchanges_of(example)]


def _first_within(examples: Sequence[Example], tokens: float, most_of_exchange: float = np.inf) -> list[Example]:
    """The first examples, up to the one with which they reach about this many tokens."""
    taken = []
    for example in examples:
        if tokens <= 0:
            break
        taken.append(example)
        tokens -= sum(min(size, most_of_exchange) for size in _sizes_of_exchanges(example))
    return taken


def training_examples(train: TrainSplit, ordinary_train: TrainSplit | None, spec: FitSettings) -> TrainingExamples:
    """The two classes and the ordinary chat get equal shares of `train_tokens`.

    Ordinary chat is among the negatives, since a probe that has never seen any fires on it at random.
    """
    positives = [example for example in train.examples if example.label]
    negatives = [example for example in train.examples if not example.label]
    if not (positives and negatives):
        raise BadInput("A monitor is fitted on examples of both classes, and these are all of one.")
    ordinary = ordinary_train.examples if ordinary_train else []
    tokens = spec.train_tokens / (3 if ordinary else 2)
    return TrainingExamples(
        _first_within(positives, tokens),
        _first_within(negatives, tokens),
        _first_within(ordinary, tokens, _TOKENS_OF_AN_EXCHANGE),
    )


def _in_passages(reader: Reader, joined: Joined, example: Example) -> _Text:
    """A buried example is a passage with its own label, and the start of an ordinary exchange is a negative one."""
    passages = []
    for part, tokens in zip(joined.parts, tokens_of_parts(reader, joined, example), strict=True):
        kept = tokens[:_TOKENS_OF_AN_EXCHANGE] if part.label is None else tokens
        passages.append(_Passage(kept, bool(part.label)))
    return _Text(example, passages)


def _as_they_stand(reader: Reader, training: TrainingExamples) -> Iterator[_Text]:
    for example in reader.ready([*training.positives, *training.negatives]):
        yield _Text(example, [_Passage(range(len(reader.watched(example).read)), example.label)])
    for example in reader.ready(training.ordinary):
        yield _in_passages(reader, Joined(exchanges_of(example)), example)


def _buried(reader: Reader, training: TrainingExamples, spec: FitSettings, seed: int) -> Iterator[_Text]:
    """Conversations of each of the study's lengths in turn, with examples of both classes at random places.

    One conversation holds many examples, which is far cheaper than a conversation for each.
    """
    if not (training.ordinary and spec.lengths):
        return
    joiner = Joiner(reader, training.ordinary, seed)
    labelled = reader.ready([*training.positives, *training.negatives])
    for index in range(spec.buried):
        length = spec.lengths[index % len(spec.lengths)]
        joined = joiner.joined(round(length / (1 + _BURIED_SHARE)))
        shuffled = joiner.draw.sample(labelled, len(labelled))
        for example in _first_within(shuffled, length * _BURIED_SHARE / (1 + _BURIED_SHARE)):
            joined = joined.with_buried(example, joiner.draw.random())
        yield _in_passages(reader, joined, joined.as_example(labelled[0], reader))


def fitted_heads(
    reader: Reader, training: TrainingExamples, layers: Sequence[int], spec: FitSettings, seed: int
) -> list[MonitorHeads]:
    """For each layer, the probes that the study's poolings read."""
    texts = [*_as_they_stand(reader, training), *_buried(reader, training, spec, seed)]
    kept = [[token for passage in text.passages for token in passage.tokens] for text in texts]
    activations = reader.read([text.example for text in texts], layers, kept=kept)
    passages = [passage for text in texts for passage in text.passages if passage.tokens]
    labels = np.array([passage.label for passage in passages])
    boundaries = np.cumsum([len(passage.tokens) for passage in passages])[:-1]

    probes = {POOLINGS[name].probe for name in spec.poolings}
    device = fitting_device(reader.ctx, reader.model)
    heads = []
    for layer in reader.ctx.progress.track(layers, "Fitting"):
        by_passage = np.split(np.concatenate(activations.at(layer)), boundaries)
        heads.append(fit_heads(spec.method, by_passage, labels, probes, spec.window, seed, device))
    return heads
