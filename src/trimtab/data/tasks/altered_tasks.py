"""Tasks that ask whether a sentence was altered, after Conneau et al. (2018).

Only sentences that can be altered take part, and a hash picks the half that are. No sentence appears in both forms.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TypeVar

from trimtab.data.tasks.example import TaskExample, balanced, lottery
from trimtab.data.tasks.treebank import Sentence, Word

T = TypeVar("T")

_ORIGINAL, _ALTERED = "original", "altered"


def _one_of(choices: Sequence[T], sentence: Sentence, purpose: str) -> T:
    return choices[lottery(purpose, sentence.text) % len(choices)]


def _either(sentence: Sentence, altered_forms: Sequence[str], task: str) -> TaskExample:
    label, forms = _one_of([(_ORIGINAL, sentence.forms), (_ALTERED, altered_forms)], sentence, task)
    return TaskExample(sentence.origin, " ".join(forms), label)


def _can_swap(one: Word, other: Word) -> bool:
    return not (one.is_punctuation or other.is_punctuation) and one.form.casefold() != other.form.casefold()


def swapped_words(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Whether two neighbouring words were swapped. The first word and punctuation stay in place."""
    examples = []
    for sentence in sentences:
        words = sentence.words
        places = [index for index in range(1, len(words) - 1) if _can_swap(words[index], words[index + 1])]
        if places:
            place = _one_of(places, sentence, "place of the swap")
            forms = sentence.forms
            forms[place], forms[place + 1] = forms[place + 1], forms[place]
            examples.append(_either(sentence, forms, "swapped words"))
    return balanced(examples)


def _replaceable(sentence: Sentence, counts: Counter[str]) -> Iterator[tuple[int, Hashable]]:
    """The index of each noun and verb that may be replaced, and what its replacement must have in common with it."""
    for index, word in enumerate(sentence.words):
        if index and word.part_of_speech in ("NOUN", "VERB") and word.form == word.form.lower():
            frequency_band = counts[word.form].bit_length()
            yield index, (sentence.origin.split, word.part_of_speech, *sorted(word.features.items()), frequency_band)


def replaced_word(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Whether a noun or verb was replaced by one from the same split, with the same inflection and a like frequency."""
    counts = Counter(form for sentence in sentences for form in sentence.forms)
    forms_of_sort: dict[Hashable, set[str]] = defaultdict(set)
    for sentence in sentences:
        for index, sort in _replaceable(sentence, counts):
            forms_of_sort[sort].add(sentence.words[index].form)
    in_order = {sort: sorted(forms) for sort, forms in forms_of_sort.items()}

    examples = []
    for sentence in sentences:
        places = [(index, sort) for index, sort in _replaceable(sentence, counts) if len(in_order[sort]) > 1]
        if places:
            place, sort = _one_of(places, sentence, "place of the replacement")
            forms = sentence.forms
            forms[place] = _one_of([form for form in in_order[sort] if form != forms[place]], sentence, "replacement")
            examples.append(_either(sentence, forms, "replaced word"))
    return balanced(examples)


def _two_clauses(sentence: Sentence) -> tuple[range, range] | None:
    """The words of two clauses that one conjunction joins, if those make up the sentence and each has a subject."""
    root, words = sentence.root, sentence.words
    conjuncts = sentence.dependents(root, "conj")
    if len(conjuncts) != 1 or not all(sentence.dependents(head, "nsubj") for head in (root, *conjuncts)):
        return None
    conjunctions = sentence.dependents(conjuncts[0], "cc")
    if len(conjunctions) != 1:
        return None
    spoken = [index for index, word in enumerate(words) if not word.is_punctuation and index != conjunctions[0]]
    before = [index for index in spoken if index < conjunctions[0]]
    after = [index for index in spoken if index > conjunctions[0]]
    in_second_clause = [index for index in spoken if conjuncts[0] in (index, *sentence.ancestors(index))]
    if not (before and after) or before[0] != 0 or after != in_second_clause:
        return None
    return range(before[-1] + 1), range(after[0], after[-1] + 1)


def _with_clauses_swapped(sentence: Sentence, first: range, second: range) -> list[str]:
    """The capital letter stays at the start of the sentence, where it would otherwise give the swap away."""
    forms = sentence.forms
    opening = sentence.words[0]
    if opening.form[0].isupper():
        forms[second.start] = forms[second.start][0].upper() + forms[second.start][1:]
        if not opening.lemma[:1].isupper():
            forms[0] = opening.form[0].lower() + opening.form[1:]
    between = forms[first.stop : second.start]
    return [*forms[second.start : second.stop], *between, *forms[: first.stop], *forms[second.stop :]]


def swapped_clauses(sentences: Sequence[Sentence]) -> list[TaskExample]:
    """Whether two joined clauses were swapped. Both classes have the longer clause first equally often."""
    examples = []
    for sentence in sentences:
        if clauses := _two_clauses(sentence):
            first, second = clauses
            example = _either(sentence, _with_clauses_swapped(sentence, first, second), "swapped clauses")
            leading, trailing = clauses if example.label == _ORIGINAL else (second, first)
            leads_with_longer = len(leading) > len(trailing)
            examples.append(TaskExample(example.origin, example.text, example.label, stratum=leads_with_longer))
    return balanced(examples)
