"""Tasks from a treebank. Its sentences come from a small grammar, in which a word's form shows its features."""

import random
from collections import Counter

import polars as pl
import pytest

from trimtab.core.errors import BadInput
from trimtab.data.tasks.spec import TaskData
from trimtab.data.tasks.suite import DERIVATIONS, read_suite


def noun_phrase(draw, words, head, relation, nesting=0):
    """Add a noun, with any adjectives and any nouns that hang from it. A word is its form, tags, head and relation."""
    plural = draw.random() < 0.4
    form = f"noun{draw.randrange(300)}{'s' if plural else ''}"
    noun = [form, "NOUN", f"Number={'Plur' if plural else 'Sing'}", head, relation]
    words += [[f"adj{draw.randrange(12)}", "ADJ", "_", noun, "amod"] for _ in range(draw.choice([0, 0, 0, 1, 2]))]
    words.append(noun)
    if nesting < 3 and draw.random() < 0.35:
        noun_phrase(draw, words, noun, "nmod", nesting + 1)


def clause(draw, words, verb):
    noun_phrase(draw, words, verb, "nsubj")
    words.append(verb)
    noun_phrase(draw, words, verb, "obj")


def new_verb(draw, head, relation):
    past = draw.random() < 0.4
    features = f"Tense={'Past' if past else 'Pres'}|VerbForm=Fin"
    return [f"verb{draw.randrange(200)}{'ed' if past else ''}", "VERB", features, head, relation]


def sentence(draw):
    words = []
    root = new_verb(draw, None, "root")
    clause(draw, words, root)
    if draw.random() < 0.4:
        second = new_verb(draw, root, "conj")
        words.append(["and", "CCONJ", "_", second, "cc"])
        clause(draw, words, second)
    words.append([".", "PUNCT", "_", root, "punct"])
    numbers = {id(word): number for number, word in enumerate(words, 1)}
    lines = []
    for number, (lemma, tag, features, head, relation) in enumerate(words, 1):
        form = lemma.capitalize() if number == 1 else lemma
        cells = [number, form, lemma, tag, "_", features, numbers.get(id(head), 0), relation, "_", "_"]
        lines.append("\t".join(map(str, cells)))
    return "\n".join(lines)


@pytest.fixture(scope="module")
def sentences():
    draw = random.Random(0)
    return [sentence(draw) for _ in range(800)]


def suite_of(folder, sentences, **keys):
    (path := folder / "trees.conllu").write_text("\n\n".join(sentences) + "\n")
    return read_suite(TaskData(treebank=str(path), examples=600, **keys)).frame


@pytest.fixture(scope="module")
def suite(tmp_path_factory, sentences):
    return suite_of(tmp_path_factory.mktemp("treebank"), sentences)


@pytest.fixture
def examples(suite, sentences):
    """For a task: each line, the words of its text, and the columns of its sentence in the treebank."""

    def of(task):
        lines = suite.filter(task=task).to_dicts()
        assert len(lines) > 50
        trees = [[word.split("\t") for word in sentences[line["row"] - 1].splitlines()] for line in lines]
        return [(line, line["reply"].split(), tree) for line, tree in zip(lines, trees, strict=True)]

    return of


def test_every_task_is_derived_and_a_sentence_has_one_split_in_all_of_them(suite):
    assert set(suite["task"]) == set(DERIVATIONS)
    assert suite.group_by("row").agg(pl.col("split", "group").n_unique()).select("split", "group").max().row(0) == (
        1,
        1,
    )
    assert suite.filter(task="relation")["split"].value_counts(sort=True)["count"].to_list() == [330, 180, 90]


def test_length_and_word_content_can_be_read_from_the_text(examples):
    for line, words, _ in examples("length"):
        least, most = map(int, line["target"].split(" to "))
        assert least <= len(words) <= most
    targets = {line["target"] for line, _, _ in examples("word_content")}
    for line, words, _ in examples("word_content"):
        assert [word for word in map(str.lower, words) if word in targets] == [line["target"]]


def test_depth_is_the_longest_chain_of_heads_and_length_tells_nothing_of_it(examples):
    def depth(tree, number):
        head = int(tree[number - 1][6])
        return 1 + depth(tree, head) if head else 0

    by_length = {}
    for line, words, tree in examples("depth"):
        deepest, usual = max(depth(tree, int(word[0])) for word in tree), int(line["target"].split()[-1])
        assert line["target"] == f"{'under ' * (deepest < usual)}{'over ' * (deepest > usual)}{usual}"
        by_length.setdefault((line["split"], len(words)), Counter())[line["target"]] += 1
    assert all(len(counts) == 3 and len(set(counts.values())) == 1 for counts in by_length.values())


def test_top_relations_are_the_main_clauses_parts_in_order(examples):
    for line, words, _ in examples("top_relations"):
        assert line["target"] == "nsubj root obj" + " conj" * ("and" in words)


@pytest.mark.parametrize(
    ("task", "relation", "ending", "marked"),
    [("tense", "root", "ed", "Past"), ("subject_number", "nsubj", "s", "Plur"), ("object_number", "obj", "s", "Plur")],
)
def test_a_feature_is_that_of_the_main_clauses_word_which_is_in_one_split(examples, task, relation, ending, marked):
    splits_of = {}
    for line, _, tree in examples(task):
        target = next(word[2] for word in tree if word[7] == relation)
        assert target.endswith(ending) == (line["target"] == marked)
        splits_of.setdefault(target, set()).add(line["split"])
    assert all(len(splits) == 1 for splits in splits_of.values())
    assert 2 * sum(line["target"] == marked for line, _, _ in examples(task)) == len(examples(task))


def changes(words, tree):
    return [(index, word[1], words[index]) for index, word in enumerate(tree) if word[1] != words[index]]


@pytest.mark.parametrize("task", ["swapped_words", "replaced_word", "swapped_clauses"])
def test_only_altered_sentences_differ_and_none_is_there_in_both_forms(examples, task):
    assert all(bool(changes(words, tree)) == (line["target"] == "altered") for line, words, tree in examples(task))
    assert len({line["row"] for line, _, _ in examples(task)}) == len(examples(task))


def test_each_alteration_is_the_one_that_its_task_names(examples):
    def altered(task):
        return [(words, tree) for line, words, tree in examples(task) if line["target"] == "altered"]

    for words, tree in altered("swapped_words"):
        (first, old, new), second = changes(words, tree)
        assert second == (first + 1, new, old)
        assert 0 < first < len(words) - 2
    for words, tree in altered("replaced_word"):
        ((_, old, new),) = changes(words, tree)
        assert [part for part in old if not part.isdigit()] == [part for part in new if not part.isdigit()]
    for words, tree in altered("swapped_clauses"):
        first, second = " ".join(word[2] for word in tree[:-1]).split(" and ")
        assert " ".join(words) == f"{second} and {first} .".capitalize()


def number_at(line, column):
    return line["reply"][: line[column]].count(" ") + 1


def test_edge_tasks_point_at_the_treebanks_words_and_heads(examples):
    for line, _, tree in examples("part_of_speech"):
        word = tree[number_at(line, "start") - 1]
        assert (line["reply"][line["start"] : line["end"]], line["target"]) == (word[1], word[3])
    for line, _, tree in examples("relation"):
        word = tree[number_at(line, "start") - 1]
        assert (number_at(line, "second_start"), line["target"]) == (int(word[6]), word[7])
    for line, _, tree in examples("attachment"):
        is_head = number_at(line, "second_start") == int(tree[number_at(line, "start") - 1][6])
        assert is_head == (line["target"] == "head")


def test_the_files_order_plays_no_part(tmp_path, sentences, suite):
    tasks = ["tense", "replaced_word"]
    backwards = suite_of(tmp_path, sentences[::-1], derive=tasks)
    assert set(backwards["id"]) == set(suite.filter(pl.col("task").is_in(tasks))["id"])


def test_a_task_with_too_few_examples_is_left_out_unless_the_study_names_it(tmp_path, sentences):
    without_tense = [one.replace("Tense=", "Aspect=") for one in sentences[:250]]
    assert {"tense", "relation"} & set(suite_of(tmp_path, without_tense)["task"]) == {"relation"}
    with pytest.raises(BadInput, match="'tense' cannot be probed: its train split has 0 groups"):
        suite_of(tmp_path, without_tense, derive="tense")
    with pytest.raises(BadInput, match="too few for any task"):
        suite_of(tmp_path, sentences[:20])


@pytest.mark.parametrize(
    ("heads", "cause"),
    [
        ("0 3 2 1 1", "do not form one tree"),
        ("0 0 1 1 1", "do not form one tree"),
        ("0 1 1 1 9", "head is not the number of a word"),
        ("_ _ _ _ _", "head is not the number of a word"),
    ],
)
def test_a_sentence_that_is_no_tree_is_refused_by_its_number(tmp_path, sentences, heads, cause):
    lines = [f"{number}\tw\tw\tX\t_\t_\t{head}\tdep\t_\t_" for number, head in enumerate(heads.split(), 1)]
    with pytest.raises(BadInput, match=f"trees.conllu, sentence 2 .*{cause}"):
        suite_of(tmp_path, [sentences[0], "\n".join(lines)])
