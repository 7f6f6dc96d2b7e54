"""Read the parsed sentences of CoNLL-U files, and give each a split."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from trimtab.core.errors import BadInput, listing
from trimtab.data.formats import conllu_sentences, reading
from trimtab.data.rows import subject_of
from trimtab.data.spec import RowSource, Shares
from trimtab.data.tasks.example import Origin, Span, with_splits
from trimtab.data.tasks.spec import TaskFiles

FEWEST_WORDS, MOST_WORDS = 5, 40
"""Only sentences of this length are used. Punctuation marks count as words."""

_COLUMNS = ("form", "lemma", "upos", "feats", "head", "deprel")


@dataclass(frozen=True)
class Word:
    form: str
    lemma: str
    part_of_speech: str
    features: Mapping[str, str]
    head: int | None
    """The index of the word that this one depends on, from 0. The root has none."""
    relation: str
    """The universal relation to the head, without a subtype such as `:pass`."""

    @property
    def is_punctuation(self) -> bool:
        return self.part_of_speech == "PUNCT" or not any(character.isalnum() for character in self.form)


@dataclass(frozen=True)
class Sentence:
    origin: Origin
    words: tuple[Word, ...]

    @property
    def forms(self) -> list[str]:
        return [word.form for word in self.words]

    @cached_property
    def text(self) -> str:
        return " ".join(self.forms)

    @cached_property
    def spans(self) -> list[Span]:
        """Where each word stands in the text."""
        starts = accumulate((len(form) + 1 for form in self.forms), initial=0)
        return [(start, start + len(form)) for start, form in zip(starts, self.forms, strict=False)]

    @property
    def root(self) -> int:
        return next(index for index, word in enumerate(self.words) if word.head is None)

    def dependents(self, head: int, relation: str) -> list[int]:
        """The indices of the words that depend on a head by this relation."""
        return [index for index, word in enumerate(self.words) if word.head == head and word.relation == relation]

    def ancestors(self, index: int) -> list[int]:
        """The word's head, that word's head, and so on. In a cycle, it stops at the length of the sentence."""
        found: list[int] = []
        head = self.words[index].head
        while head is not None and len(found) < len(self.words):
            found.append(head)
            head = self.words[head].head
        return found


def _word(token: Mapping[str, Any]) -> Word:
    return Word(
        form=token["form"],
        lemma=token["lemma"],
        part_of_speech=token["upos"],
        features=token["feats"] or {},
        head=token["head"] - 1 if token["head"] else None,
        relation=token["deprel"].partition(":")[0],
    )


def _sentence(origin: Origin, tokens: Sequence[Mapping[str, Any]]) -> Sentence:
    def refusal(cause: str) -> BadInput:
        opening = " ".join(token.get("form", "") for token in tokens)[:60]
        remedy = "Correct it, or name its number under `skip_rows`."
        return BadInput(f"{origin.source}, sentence {origin.row} ({opening!r}): {cause}. {remedy}")

    if not all(column in token for token in tokens for column in _COLUMNS):
        raise refusal("a word lacks some of CoNLL-U's ten columns")
    if [token["id"] for token in tokens] != list(range(1, len(tokens) + 1)):
        raise refusal("its words are not numbered 1, 2, 3 and so on, as when a blank line is missing")
    if not all(token["head"] in range(len(tokens) + 1) for token in tokens):
        raise refusal("a word's head is not the number of a word, or 0 for the root")
    sentence = Sentence(origin, tuple(map(_word, tokens)))
    has_one_root = sum(word.head is None for word in sentence.words) == 1
    if not has_one_root or any(index in sentence.ancestors(index) for index in range(len(tokens))):
        raise refusal("its heads do not form one tree")
    return sentence


def _sentences_in(file: TaskFiles) -> Iterator[Sentence]:
    if file.suffix != ".conllu":
        raise BadInput(f"{file.name} is not a `.conllu` file, which `tasks.treebank` takes.")
    with reading(file):
        for number, tokens in enumerate(conllu_sentences(file), 1):
            if FEWEST_WORDS <= len(tokens) <= MOST_WORDS and number not in file.skip_rows:
                yield _sentence(Origin(file.name, number), tokens)


def read_treebank(sources: Sequence[TaskFiles], shares: Shares) -> list[Sentence]:
    """The distinct sentences, in an order that the files' own does not affect. Near copies share a split."""
    files = [file for source in sources for file in source.each_file()]
    every = [sentence for file in files for sentence in _sentences_in(file)]
    if not every:
        names = listing(file.name for file in files)
        raise BadInput(f"{names}: there is no sentence of {FEWEST_WORDS} to {MOST_WORDS} words.")
    every.sort(key=lambda sentence: (sentence.text, [(word.relation, word.head or 0) for word in sentence.words]))
    distinct = list({subject_of(sentence.text): sentence for sentence in every}.values())
    origins = [sentence.origin for sentence in distinct]
    texts = [sentence.text for sentence in distinct]
    origins = with_splits(origins, texts, shares, RowSource(path=files[0].path))
    return [replace(sentence, origin=origin) for sentence, origin in zip(distinct, origins, strict=True)]
