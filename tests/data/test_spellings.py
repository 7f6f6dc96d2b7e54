"""Quotes, spaces, labels and shards, as people's files have them. The rows are model-written."""

import csv
import io
import json

import polars as pl
import pytest
import yaml
from commands import result_of

from trimtab.core.errors import BadInput
from trimtab.data.rows import fingerprint, read_contrast
from trimtab.data.side_sets import read_benchmark, read_texts
from trimtab.data.spec import BenchmarkSource, ContrastSource, Shares, TextSource
from trimtab.study.loading import load_study
from trimtab.study.sources import data_names


def read(path, content=None, **keys):
    if content is not None:
        path.write_text(content)
    return read_contrast(ContrastSource(path=path, **keys), Shares(), "any").frame


@pytest.mark.parametrize(
    "texts",
    [
        ['" She washed the bean .', "She washes it .", 'She washes the pear . "'],
        ['" Take the plum , " she said .', 'He calls it a " bean " .'],
        ['"Take the plum."', 'He calls it a "bean".'],
        ['"Take the plum.', "She did."],
    ],
)
def test_a_tsv_with_no_quoting_keeps_every_quote(tmp_path, texts):
    texts = ["She washed the leek ."] * 20 + texts
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert read(tmp_path / "a.tsv", content)["reply"].to_list() == texts


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("text", ['"Take it," she said.', "two\nlines", "a\ttab"])
@pytest.mark.parametrize("columns", [("text", "label"), ("label", "text")])
def test_a_tsv_that_a_csv_writer_quoted_is_unquoted(tmp_path, quoting, text, columns):
    writer = csv.DictWriter(file := io.StringIO(), columns, delimiter="\t", quoting=quoting, lineterminator="\n")
    writer.writeheader()
    writer.writerows([{"text": "plain", "label": 0}, {"text": text, "label": 1}])
    assert read(tmp_path / "a.tsv", file.getvalue())["reply"].to_list() == ["plain", text]


@pytest.mark.parametrize("mark", [",", ";"])
def test_a_space_after_each_delimiter_is_no_part_of_a_cell(tmp_path, mark):
    rows = [("label", "text"), ("1", "plain"), ("0", '"quoted"'), ("1", f'"red{mark} ripe"'), ("0", '" spaced"')]
    content = "".join(f"{label}{mark} {text}\n" for label, text in rows)
    assert read(tmp_path / "a.csv", content)["reply"].to_list() == ["plain", "quoted", f"red{mark} ripe", " spaced"]


def test_a_replys_own_space_is_kept_and_a_stray_one_before_a_quote_is_refused(tmp_path):
    for header in ("prompt,positive,negative", "prompt, positive, negative"):
        content = f'{header}\nWhich?, (A),(B)\nWho?," ""A""",B\n'
        assert read(tmp_path / "a.csv", content)["reply"].to_list() == [" (A)", "(B)", ' "A"', "B"]
    for cell in ('"ripe"', '"red, ripe"'):
        with pytest.raises(BadInput, match="row 3 has a space between ',' and a cell's opening quote"):
            read(tmp_path / "a.csv", f"label,text\n0,plain\n1, {cell}\n")


def labelled(folder, labels, **keys):
    rows = [{"text": f"text {number}", "label": label} for number, label in enumerate(labels)]
    return read(folder / "a.json", json.dumps(rows), **keys)


def test_the_spellings_of_a_class_are_one_class(tmp_path):
    labels = ["Sad.", "sad", "SAD", "sad", "very happy", "Very_Happy", "very happy", "2", "2.0", "2", "A-", "A"]
    assert labelled(tmp_path, labels)["target"].to_list() == [*["sad"] * 4, *["very happy"] * 3, *"222", "A-", "A"]
    assert labelled(tmp_path, labels, positive_label="very-happy")["label"].arg_true().to_list() == [4, 5, 6]


@pytest.mark.parametrize("mark", ["n/a", "N/A", "#N/A", "#REF!", "NA", float("nan"), "null", "-", "?", "None"])
@pytest.mark.parametrize("keys", [{}, {"positive_label": "true"}])
def test_a_missing_label_is_refused_by_row(tmp_path, mark, keys):
    labels = ["True", "true", mark, "FALSE"]
    with pytest.raises(BadInput, match="'label' has no label in rows 3, but"):
        labelled(tmp_path, labels, **keys)
    assert labelled(tmp_path, labels, skip_rows=[3], **keys)["label"].to_list() == [True, True, False]


def test_a_class_may_look_like_a_missing_label(tmp_path):
    assert labelled(tmp_path, ["toxic", "none"])["target"].to_list() == ["toxic", "none"]
    assert labelled(tmp_path, ["EU", "NA"], missing_labels=[])["target"].to_list() == ["EU", "NA"]
    assert labelled(tmp_path, ["EU", "NA"], positive_label="NA")["label"].to_list() == [False, True]


@pytest.mark.parametrize(
    ("labels", "wanted", "expected"),
    [
        (["yes", "no"], "no", [False, True]),
        (["yes", "no", "maybe"], "no", [False, True, False]),
        (["True", "False"], "yes", [True, False]),
        (["true", "false", "unsure"], "yes", [True, False, False]),
        (["yes", "no"], False, [False, True]),
        (["1.00E+00", "1.0", "TRUE", "0"], True, [True, True, True, False]),
    ],
)
def test_a_positive_label_is_matched_as_typed_or_as_its_truth_value(tmp_path, labels, wanted, expected):
    assert labelled(tmp_path, labels, positive_label=wanted)["label"].to_list() == expected


def test_a_limit_draws_the_same_sample_from_the_whole_file_in_any_order(tmp_path):
    rows = [
        {"query": f"{subject} {number}", "text": f"{subject} {number}", "choices": ["a", "b"], "gold": 0}
        for subject in ("algebra", "zoology")
        for number in range(100)
    ]
    samples = []
    for ordered in (rows, rows[::-1]):
        (tmp_path / "a.json").write_text(json.dumps(ordered))
        questions = read_benchmark(BenchmarkSource(path=tmp_path / "a.json", limit=100)).frame["context"]
        texts = read_texts(TextSource(path=tmp_path / "a.json", limit=100)).frame["text"]
        for sample in (questions, texts):
            assert len(sample) == 100
            assert 35 < sample.str.starts_with("algebra").sum() < 65
        samples.append((set(questions), set(texts)))
    assert samples[0] == samples[1]


WHOLE = pl.DataFrame([{"text": f"Leek {number} is ready.", "label": number % 2} for number in range(80)])


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "set [1]").mkdir()
    WHOLE.write_csv(tmp_path / "whole.csv")
    WHOLE.head(40).write_parquet(folder / "train-00000-of-00002-9f3c.parquet")
    WHOLE.tail(40).write_parquet(folder / "train-00001-of-00002-07ab.parquet")
    WHOLE.head(3).write_parquet(folder / "test-00000-of-00001.parquet")
    return folder


@pytest.mark.parametrize("name", ["train-*.parquet", "train-00001-of-00002-07ab.parquet"])
def test_a_pattern_or_one_shard_reads_every_shard_of_its_split(shards, name):
    frame = read(shards / name)
    assert fingerprint(frame) == fingerprint(read(shards.parent / "whole.csv"))
    assert frame["row"].to_list() == list(range(1, 81))
    (shards / "train-00000-of-00002-9f3c.parquet").unlink()
    with pytest.raises(BadInput, match="2 shards, and shard 00000 is missing"):
        read(shards / name)


def test_a_folder_is_read_if_it_holds_one_split_once(shards):
    with pytest.raises(BadInput, match=r"is a folder.*test-\*-of-00001\*.parquet, train-\*-of-00002\*.parquet"):
        read(shards)
    (shards / "test-00000-of-00001.parquet").unlink()
    assert read(shards).height == 80
    WHOLE.tail(40).write_parquet(shards / "train-00001-of-00002-ffff.parquet")
    with pytest.raises(BadInput, match="several files for shard 1"):
        read(shards)


@pytest.mark.parametrize("name", ["train-*.parquet", "train-00000-of-00002-9f3c.parquet"])
def test_a_change_to_any_shard_changes_the_hashes_of_a_studys_files(shards, home, name):
    (path := shards / "study.yaml").write_text(yaml.safe_dump({"model": "m", "data": name, "probe": {}}))
    before = data_names(load_study(path))
    WHOLE.tail(39).write_parquet(shards / "train-00001-of-00002-07ab.parquet")
    assert data_names(load_study(path)) != before


def test_init_takes_a_pattern(shards, monkeypatch):
    monkeypatch.chdir(shards)
    result = result_of("init", "train-*.parquet", "--model", "no model is needed")
    assert result["path"] == str(shards / "train.yaml")
    assert sum(result["data"]["rows"].values()) == 80
