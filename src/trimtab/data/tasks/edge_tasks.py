"""Tasks about one word or a pair of words, after Tenney et al. (2019). Punctuation is left out."""

from collections.abc import Iterator, Sequence

from trimtab.data.tasks.example import TaskExample, balanced, lottery
from trimtab.data.tasks.treebank import Sentence

_UNKNOWN = "_"
"""What CoNLL-U has in a column that is not annotated."""
_FARTHEST = 6
"""The greatest distance, in words, between the two words of an example of `attachment`."""


def _words(sentence: Sentence) -> list[int]:
    return [index for index, word in enumerate(sentence.words) if not word.is_punctuation]


def _edges(sentence: Sentence) -> Iterator[tuple[int, int]]:
    """Each word that has a head, and that head."""
    words = _words(sentence)
    for index in words:
        head = sentence.words[index].head
        if head is not None and head in words:
            yield index, head


def _example(sentence: Sentence, label: str, *words: int, stratum: int | None = None) -> TaskExample:
    spans = tuple(sentence.spans[index] for index in words)
    return TaskExample(sentence.origin, sentence.text, label, spans, stratum)


def part_of_speech(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """A word's universal part of speech."""
    examples = [_example(one, one.words[index].part_of_speech, index) for one in sentences for index in _words(one)]
    return [example for example in examples if example.label != _UNKNOWN]


def relation(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Given a word and its head, the relation between them."""
    examples = [_example(one, one.words[word].relation, word, head) for one in sentences for word, head in _edges(one)]
    return [example for example in examples if example.label != _UNKNOWN]


def attachment(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Whether the second word is the head of the first. Each distance and direction has both answers equally often."""
    examples = []
    for sentence in sentences:
        words = _words(sentence)
        for word, head in _edges(sentence):
            nearby = [other for other in words if 0 < abs(other - word) <= _FARTHEST]
            rivals = [other for other in nearby if other != head]
            if head in nearby and rivals:
                rival = rivals[lottery("rival", sentence.text, word) % len(rivals)]
                other = (head, rival)[lottery("attachment", sentence.text, word) % 2]
                label = "head" if other == head else "not its head"
                examples.append(_example(sentence, label, word, other, stratum=other - word))
    return balanced(examples)
