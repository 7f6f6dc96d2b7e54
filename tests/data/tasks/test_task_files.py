"""SentEval's files, and the user's own tasks."""

import json

import planted
import pytest

from trimtab.core.errors import BadInput
from trimtab.data.tasks.spec import TaskData
from trimtab.data.tasks.suite import read_suite

PARTITIONS = ["tr", "tr", "va", "te"] * 30


def senteval_lines(word):
    return [
        f'{part}\t{"OI"[i // 4 % 2]}\tother field\t" The {word} {i} said , " .' for i, part in enumerate(PARTITIONS)
    ]


def senteval(folder, **files):
    for name, lines in files.items():
        (folder / f"{name}.txt").write_text("\n".join(lines) + "\n")
    return read_suite(TaskData(senteval=str(folder / "*.txt"))).frame


def test_each_of_sentevals_files_is_a_task_with_its_own_partitions(tmp_path):
    frame = senteval(tmp_path, bigram_shift=senteval_lines("cat"), odd_man_out=senteval_lines("dog"))
    assert frame["task"].value_counts().sort("task").rows() == [
        ("senteval_bigram_shift", 120),
        ("senteval_odd_man_out", 120),
    ]
    read = frame.filter(task="senteval_odd_man_out").sort("row").select("split", "target", "reply").rows()
    assert read[2:5] == [
        ("select", "O", '" The dog 2 said , " .'),
        ("heldout", "O", '" The dog 3 said , " .'),
        ("train", "I", '" The dog 4 said , " .'),
    ]


def test_a_sentence_that_two_of_sentevals_files_put_in_different_splits_is_dropped(tmp_path):
    frame = senteval(tmp_path, one=[*senteval_lines("cat"), "tr\tO\tIt ."], two=[*senteval_lines("dog"), "te\tI\tit ."])
    assert frame.height == 240


@pytest.mark.parametrize("line", ["test\tO\tIt rained .", "tr\tIt rained .", "tr O It rained ."])
def test_a_line_that_is_not_in_sentevals_format_is_refused_by_its_number(tmp_path, line):
    with pytest.raises(BadInput, match=r"one\.txt, line 121 .* is not in SentEval's format"):
        senteval(tmp_path, one=[*senteval_lines("cat"), line])


def pair_lines():
    return [
        {
            "text": f"Ann{i} told Bo that she{i} won",
            "span": f"she{i}",
            "other": (f"Ann{i}", "Bo")[i % 2],
            "label": i % 2,
        }
        for i in range(150)
    ]


def own(path, **keys):
    return read_suite(TaskData(files={"own": {"path": str(path), **keys}})).frame


def quoted(frame):
    return {
        (line["reply"], line["reply"][line["start"] : line["end"]], line["reply"][slice(*second)], line["target"])
        for line in frame.to_dicts()
        for second in [(line["second_start"], line["second_end"])]
    }


def test_pairs_of_spans_are_the_same_by_quotes_by_characters_and_in_jiants_format(tmp_path):
    lines = pair_lines()
    expected = {(line["text"], line["span"], line["other"], str(line["label"])) for line in lines}
    assert quoted(own(planted.write_csv(tmp_path / "quotes.csv", lines), second_span="other")) == expected

    for line in lines:
        line["second_start"] = line["text"].index(line["other"])
        line["second_end"] = line["second_start"] + len(line["other"])
    assert quoted(own(planted.write_csv(tmp_path / "characters.csv", lines))) == expected

    records = [
        {"text": line["text"], "targets": [{"span1": [4, 5], "span2": [first, first + 1], "label": str(line["label"])}]}
        for line in lines
        for first in [2 * line["label"]]
    ]
    (path := tmp_path / "edges.jsonl").write_text("\n".join(map(json.dumps, [*records, {"text": "a", "targets": []}])))
    assert quoted(own(path)) == expected


def test_characters_place_a_quote_that_stands_twice_and_must_agree_with_it(tmp_path):
    lines = [{"text": f"she told she{i}", "span": "she", "start": 9, "end": 12, "label": i % 2} for i in range(150)]
    path = planted.write_csv(tmp_path / "both.csv", lines)
    assert set(own(path, near_copies="keep")["start"]) == {9}
    planted.write_csv(path, [*lines, lines[0] | {"start": 2, "end": 3}])
    with pytest.raises(BadInput, match="rows 152: the characters from `start` to `end` are not what 'span' quotes"):
        own(path, near_copies="keep")


@pytest.mark.parametrize(
    ("change", "keys", "message"),
    [
        ({"other": "Cy"}, {"second_span": "other"}, "rows 152: the span is not one part of the text"),
        ({"label": 1}, {"second_span": "other"}, "rows 2, 152: the same example has several labels"),
        ({}, {"second_span": "other", "span": None}, "lacks a first span"),
        ({}, {"second_start": "label"}, "lacks a `second_end` column"),
        ({}, {"split": "span"}, "has the splits 'she0'"),
        ({}, {"group": "label"}, "'own' cannot be probed: its train split has . groups"),
    ],
)
def test_a_faulty_table_is_refused_with_its_cause(tmp_path, change, keys, message):
    lines = pair_lines()
    with pytest.raises(BadInput, match=message):
        own(planted.write_csv(tmp_path / "pairs.csv", [*lines, lines[0] | change]), **keys)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ([{"span1": [1, 4], "label": "a"}], "are not ranges of the text's 3 words"),
        ([{"span1": [0, 1], "label": ["a", "b"]}], "exactly one `label`"),
        ([{"span1": [0, 1], "label": "a"}, {"span1": [0, 1], "span2": [1, 2], "label": "a"}], "all have one span"),
        ([{"span1": [0, 1], "label": " "}], "exactly one `label`"),
        ("none", "must be a list of objects"),
    ],
)
def test_faulty_targets_are_refused_with_their_cause(tmp_path, targets, message):
    (path := tmp_path / "edges.jsonl").write_text(json.dumps({"text": "one two three", "targets": targets}))
    with pytest.raises(BadInput, match=message):
        own(path)
