"""Tasks that ask for a property of a whole sentence, after Conneau et al. (2018)."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby

from trimtab.data.tasks.example import TaskExample, balanced, grouped_by, lottery, roughly_balanced, some_of
from trimtab.data.tasks.treebank import FEWEST_WORDS, MOST_WORDS, Sentence, Word

_LENGTH_BINS = ((FEWEST_WORDS, 8), (9, 12), (13, 16), (17, 20), (21, 25), (26, MOST_WORDS))
_MOST_CLASSES = 20
_FEWEST_IN_A_CLASS = 15
"""A word or a pattern is a class only if this many train sentences have it."""
_CONTENT_WORDS = ("NOUN", "VERB", "ADJ")
_CLAUSE_PARTS = ("root", "nsubj", "csubj", "obj", "iobj", "obl", "ccomp", "xcomp", "advcl", "conj")
_MOST_WITH_ONE_TARGET = 5
"""Sentences with the same target word are alike to a probe, so a common word may not take over a task."""


def _example(sentence: Sentence, label: str, stratum: object = None) -> TaskExample:
    return TaskExample(sentence.origin, sentence.text, label, stratum=stratum)


def _train(sentences: Sequence[Sentence]) -> list[Sentence]:
    """What decides a task's classes, so that held-out sentences play no part in that."""
    return [sentence for sentence in sentences if sentence.origin.split == "train"]


def _commonest(values: Iterable[str], count: int) -> set[str]:
    counts = Counter(values)
    ranked = sorted(counts, key=lambda value: (-counts[value], value))
    return {value for value in ranked[:count] if counts[value] >= _FEWEST_IN_A_CLASS}


def length(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Which of six ranges the number of words is in."""
    examples = []
    for sentence in sentences:
        least, most = next(ends for ends in _LENGTH_BINS if len(sentence.words) <= ends[1])
        examples.append(_example(sentence, f"{least} to {most}"))
    return roughly_balanced(examples)


def word_content(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Which of the commonest nouns, verbs and adjectives the sentence has. It has exactly one of them."""
    words = (word for sentence in _train(sentences) for word in sentence.words)
    content = (word.form.casefold() for word in words if word.part_of_speech in _CONTENT_WORDS)
    targets = _commonest(content, _MOST_CLASSES)
    examples = []
    for sentence in sentences:
        present = [form for form in map(str.casefold, sentence.forms) if form in targets]
        if len(present) == 1:
            examples.append(_example(sentence, present[0]))
    return roughly_balanced(examples)


def _depth(sentence: Sentence) -> int:
    return max(len(sentence.ancestors(index)) for index in range(len(sentence.words)))


def depth(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Whether the tree is shallower than the median tree, as deep, or deeper. Each length has all three as often."""
    usual = statistics.median_low([_depth(sentence) for sentence in _train(sentences)] or [0])
    examples = []
    for sentence in sentences:
        own = _depth(sentence)
        label = f"under {usual}" if own < usual else f"over {usual}" if own > usual else str(usual)
        examples.append(_example(sentence, label, stratum=len(sentence.words)))
    return balanced(examples)


def _top_relations(sentence: Sentence) -> str:
    root = sentence.root
    relations = ["root" if word.head is None else word.relation for word in sentence.words if word.head in (None, root)]
    parts = (relation for relation in relations if relation in _CLAUSE_PARTS)
    return " ".join(relation for relation, _ in groupby(parts))


def top_relations(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """The order of the main clause's parts, such as `nsubj root obj`. It stands in for the top constituents."""
    common = _commonest(map(_top_relations, _train(sentences)), _MOST_CLASSES - 1)
    examples = []
    for sentence in sentences:
        pattern = _top_relations(sentence)
        examples.append(_example(sentence, pattern if pattern in common else "other"))
    return roughly_balanced(examples)


def _in_one_split(examples: Sequence[TaskExample], split_sizes: Counter[str | None], form: str) -> list[TaskExample]:
    """Of the examples that have one target word, those of the split in which that word is the most frequent."""

    def frequency(members: list[TaskExample]) -> tuple[float, int]:
        split = members[0].origin.split
        return len(members) / split_sizes[split], lottery(form, split)

    chosen = max(grouped_by(examples, lambda one: one.origin.split), key=frequency)
    return some_of(chosen, _MOST_WITH_ONE_TARGET, "target")


def _feature_of_target(
    sentences: Sequence[Sentence], target_of: Callable[[Sentence], Word | None], feature: str, values: Sequence[str]
) -> list[TaskExample]:
    """A feature of one word of each sentence. No such word is in two splits, so a probe cannot memorise it."""
    by_form: dict[str, list[TaskExample]] = {}
    for sentence in sentences:
        target = target_of(sentence)
        if target and target.features.get(feature) in values:
            by_form.setdefault(target.form.casefold(), []).append(_example(sentence, target.features[feature]))
    split_sizes = Counter(sentence.origin.split for sentence in sentences)
    return balanced([one for form, members in by_form.items() for one in _in_one_split(members, split_sizes, form)])


def _main_verb(sentence: Sentence) -> Word | None:
    root = sentence.words[sentence.root]
    is_finite = root.features.get("VerbForm", "Fin") == "Fin"  # Some treebanks mark only the other forms.
    return root if root.part_of_speech == "VERB" and is_finite else None


def tense(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Whether the main verb is in the past or the present tense."""
    return _feature_of_target(sentences, _main_verb, "Tense", ("Past", "Pres"))


def _number_of(sentences: Sequence[Sentence], relation: str) -> list[TaskExample]:
    def common_noun(sentence: Sentence) -> Word | None:
        found = [sentence.words[index] for index in sentence.dependents(sentence.root, relation)]
        return found[0] if len(found) == 1 and found[0].part_of_speech == "NOUN" else None

    return _feature_of_target(sentences, common_noun, "Number", ("Sing", "Plur"))


def subject_number(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Whether the main clause's subject is singular or plural."""
    return _number_of(sentences, "nsubj")


def object_number(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Whether the main clause's direct object is singular or plural."""
    return _number_of(sentences, "obj")
