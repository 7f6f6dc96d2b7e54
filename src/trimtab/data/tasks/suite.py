"""Gather every task's examples into one table of rows.

The table has the columns of `trimtab.data.rows`, with each example's class in `target`, and three more:

task                       the name of the example's task
second_start, second_end   the characters of the second span, where the class is about a pair

An example about a whole text has that text as its span.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import polars as pl

from trimtab.core.errors import BadInput, listing
from trimtab.core.hashing import digest
from trimtab.data.rows import Rows, subject_of
from trimtab.data.splitting import SPLITS
from trimtab.data.tasks import altered_tasks, edge_tasks, sentence_tasks
from trimtab.data.tasks.example import TaskExample, grouped_by, some_of
from trimtab.data.tasks.own_files import read_own_task
from trimtab.data.tasks.senteval import read_senteval
from trimtab.data.tasks.spec import SENTEVAL, TaskData, TreebankTask
from trimtab.data.tasks.treebank import Sentence, read_treebank

Suite = dict[str, list[TaskExample]]
"""Each task's examples, by its name."""

DERIVATIONS: Mapping[TreebankTask, Callable[[Sequence[Sentence]], list[TaskExample]]] = {
    "length": sentence_tasks.length,
    "word_content": sentence_tasks.word_content,
    "depth": sentence_tasks.depth,
    "top_relations": sentence_tasks.top_relations,
    "swapped_words": altered_tasks.swapped_words,
    "tense": sentence_tasks.tense,
    "subject_number": sentence_tasks.subject_number,
    "object_number": sentence_tasks.object_number,
    "replaced_word": altered_tasks.replaced_word,
    "swapped_clauses": altered_tasks.swapped_clauses,
    "part_of_speech": edge_tasks.part_of_speech,
    "relation": edge_tasks.relation,
    "attachment": edge_tasks.attachment,
}

FEWEST_GROUPS = {"train": 20, "select": 10, "heldout": 20}
"""What each task needs in each split."""
_MOST_CLASSES = 1000

_SCHEMA = {
    **dict.fromkeys(("source", "id", "task", "reply", "target", "subject", "group", "split", "copy_of"), pl.String),
    **dict.fromkeys(("row", "start", "end", "second_start", "second_end", "head"), pl.Int64),
    "prompt": pl.String,
    "label": pl.Boolean,
}


def _sampled(examples: Sequence[TaskExample], data: TaskData) -> list[TaskExample]:
    """The distinct examples, up to the limit of each split. A split with an unknown name is left for the contract."""
    distinct = {(one.text, one.spans, one.origin.split): one for one in examples}
    limits = {split: round(share * data.examples) for split, share in data.shares}
    by_split = grouped_by(distinct.values(), lambda one: one.origin.split)
    return [one for own in by_split for one in some_of(own, limits.get(own[0].origin.split or "", 1), "limit")]


def _shortfall(examples: Sequence[TaskExample]) -> str | None:
    """Why a task cannot be probed, if it cannot."""
    for split in SPLITS:
        groups = len({one.origin.group for one in examples if one.origin.split == split})
        if groups < FEWEST_GROUPS[split]:
            return f"its {split} split has {groups} groups, and needs {FEWEST_GROUPS[split]}"
    classes = len({one.label for one in examples if one.origin.split == "train"})
    if not 2 <= classes <= _MOST_CLASSES:
        return f"its train split has {classes} classes, and needs from 2 to {_MOST_CLASSES:,}"
    return None


def _derived(data: TaskData) -> Suite:
    """A task with too few examples is left out, unless the study names it."""
    if not data.treebank:
        return {}
    sentences = read_treebank(data.treebank, data.shares)
    every = {name: _sampled(DERIVATIONS[name](sentences), data) for name in data.derive or DERIVATIONS}
    suite: Suite = {name: examples for name, examples in every.items() if data.derive or not _shortfall(examples)}
    if not suite:
        names = listing(source.name for source in data.treebank)
        raise BadInput(
            f"{names}: {len(sentences)} usable sentences are too few for any task. Add more of the treebank."
        )
    return suite


def _add(suite: Suite, name: str, examples: list[TaskExample]) -> None:
    if name in suite:
        raise BadInput(f"Two of the study's tasks are called {name!r}. Rename one of them, or its file.")
    suite[name] = examples


def _in_its_own_group(example: TaskExample) -> TaskExample:
    return replace(example, origin=replace(example.origin, group=digest(subject_of(example.text))[:16]))


def _from_senteval(data: TaskData) -> Suite:
    suite: Suite = {}
    for file in (file for source in data.senteval or () for file in source.each_file()):
        name = SENTEVAL + re.sub(r"\W", "_", file.file.stem, flags=re.ASCII)
        _add(suite, name, [_in_its_own_group(example) for example in _sampled(read_senteval(file), data)])
    return suite


def _without_texts_in_two_splits(examples: Suite, among: Sequence[Suite]) -> Suite:
    """SentEval partitions each file by itself, so one task's held-out sentence can be another's train sentence."""
    splits = defaultdict(set)
    for example in (example for suite in among for own in suite.values() for example in own):
        splits[subject_of(example.text)].add(example.origin.split)
    return {name: [one for one in own if len(splits[subject_of(one.text)]) == 1] for name, own in examples.items()}


def _line(task: str, example: TaskExample) -> dict[str, object]:
    spans = example.spans or [(0, len(example.text))]
    return vars(example.origin) | {
        "id": digest([task, example.text, example.spans, example.label, example.origin.split])[:16],
        "task": task,
        "reply": example.text,
        "target": example.label,
        "subject": subject_of(example.text),
        **dict(zip(("start", "end"), spans[0], strict=True)),
        **dict(zip(("second_start", "second_end"), spans[1] if len(spans) > 1 else (None, None), strict=True)),
    }


def _refuse_if_short(name: str, examples: Sequence[TaskExample]) -> None:
    unknown = {one.origin.split for one in examples} - set(SPLITS)
    if unknown:
        raise BadInput(
            f"{examples[0].origin.source} has the splits {listing(map(repr, sorted(map(str, unknown))))}. "
            "Use train, select and heldout, or say `split: null` to have the rows split for you."
        )
    if cause := _shortfall(examples):
        raise BadInput(f"The task {name!r} cannot be probed: {cause}. Change its examples, or leave it out.")


def read_suite(data: TaskData) -> Rows:
    """The examples of every task, each with its group and split."""
    suite = _derived(data)
    roles = {"a treebank's word": "FORM"} if data.treebank else {}
    for name, source in data.files.items():
        own_examples, columns = read_own_task(source, data.shares)
        _add(suite, name, _sampled(own_examples, data))
        roles |= {f"{name}.{role}": column for role, column in columns.items()}
    if data.senteval:
        roles["SentEval's sentence"] = "the last field"
    senteval = _from_senteval(data)
    for name, examples in _without_texts_in_two_splits(senteval, among=[suite, senteval]).items():
        _add(suite, name, examples)
    for name, examples in suite.items():
        _refuse_if_short(name, examples)
    lines = [_line(name, example) for name, examples in suite.items() for example in examples]
    frame = pl.DataFrame(lines, schema=_SCHEMA)
    return Rows(frame.drop("copy_of") if frame["copy_of"].is_null().all() else frame, roles)
