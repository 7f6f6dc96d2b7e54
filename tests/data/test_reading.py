import csv
import io
import json

import polars as pl
import pytest

from trimtab.core.errors import BadInput
from trimtab.data.examples import cases_of, take
from trimtab.data.rows import fingerprint, read_contrast
from trimtab.data.side_sets import read_benchmark
from trimtab.data.spec import BenchmarkSource, ContrastSource, Shares

ROWS = [
    {"prompt": "007", "positive": " leading space", "negative": "NA"},
    {"prompt": 'two\nlines, and a "quote"', "positive": "café; crème", "negative": "null"},
    {"prompt": "1.50", "positive": "=1+1", "negative": "TRUE"},
]


def delimited(rows=ROWS, **options):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), **{"lineterminator": "\n", **options})
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def read(folder, name, content, **keys):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_contrast(ContrastSource(path=folder / name, **keys), Shares()).frame


def parquet():
    pl.DataFrame(ROWS).write_parquet(file := io.BytesIO())
    return file.getvalue()


SAVED = {
    "bom.csv": "\ufeff" + delimited(),
    "crlf.csv": delimited().replace("\n", "\r\n"),
    "semicolons.csv": delimited(delimiter=";"),
    "tabs.tsv": delimited(delimiter="\t"),
    "header.CSV": delimited().replace("prompt,positive", "Prompt , POSITIVE"),
    "blank rows.csv": "\n" + delimited() + ",,\n\n",
    "title.csv": "Pairs, exported in May\n\n" + delimited(delimiter=";"),
    "padded title.csv": "Pairs,,\n,,\n" + delimited(),
    "reordered.csv": delimited(ROWS[::-1]),
    "array.json": json.dumps(ROWS),
    "lines.jsonl": "\n".join(map(json.dumps, ROWS)),
    "table[1].parquet": parquet(),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_the_rows_gives_one_fingerprint(tmp_path, name):
    assert fingerprint(read(tmp_path, name, SAVED[name])) == fingerprint(read(tmp_path, "clean.csv", delimited()))


def test_text_is_never_retyped_or_trimmed(tmp_path):
    frame = read(tmp_path, "a.csv", delimited())
    assert frame.select("prompt", "reply", "label").rows() == [
        (row["prompt"], row[side], side == "positive") for row in ROWS for side in ("positive", "negative")
    ]


def test_a_data_set_folder_is_read_through_datasets(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.parquet").write_bytes(parquet())
    frame = read_contrast(ContrastSource(hub=str(tmp_path / "set")), Shares()).frame
    assert fingerprint(frame) == fingerprint(read(tmp_path, "clean.csv", delimited()))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", delimited().encode("cp1252"), "not UTF-8"),
        ("a.csv", "prompt,positive,negative\na,b,c,d\n", "row 2 has 4 cells"),
        ("a.csv", 'prompt,positive,negative\na,"b,c\n', "row 2 is not valid CSV"),
        ("a.csv", "prompt,positive,negative\n", "has no rows"),
        ("a.csv", "ask,positive,negative\na,b,c\n", "lacks a `prompt` column"),
        ("a.csv", "text,label\na,cat\nb,dog\n", "positive_label"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{oops\n', "line 2 is not valid JSON"),
        ("a.parquet", "text", "not valid Parquet"),
        ("a.pkl", "text", "not a kind of file"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    with pytest.raises(BadInput, match=cause):
        read(tmp_path, name, content)


def test_labelled_texts_pairs_of_texts_and_two_lists_are_all_contrasts(tmp_path):
    labelled = read(tmp_path, "a.csv", "text,label\nup,TRUE\ndown,no\n")
    texts = read(tmp_path, "b.csv", "positive,negative\nup,down\n")
    for frame in (labelled, texts):
        assert frame.select("prompt", "reply", "label").rows() == [(None, "up", True), (None, "down", False)]
    (tmp_path / "up.txt").write_text("up\n")
    (tmp_path / "down.json").write_text('[{"instruction": "down"}]')
    source = ContrastSource(positive_prompts=str(tmp_path / "up.txt"), negative_prompts=str(tmp_path / "down.json"))
    lists = read_contrast(source, Shares()).frame
    assert lists.select("prompt", "reply", "label").rows() == [("up", None, True), ("down", None, False)]


def test_new_rows_never_move_old_ones(tmp_path):
    rows = [{"prompt": f"p{i}", "positive": "a", "negative": "b"} for i in range(300)]
    few, many = (
        dict(read(tmp_path, "a.csv", delimited(r)).select("prompt", "split").rows()) for r in (rows[:99], rows)
    )
    assert few.items() <= many.items()
    assert set(few.values()) == {"train", "select", "heldout"}


def test_two_way_questions_are_shown_in_both_orders(tmp_path):
    row = {"prompt": "Which?\n (A) tea\n (B) coffee", "positive": "(A)", "negative": "(B)"}
    cases = cases_of(take(read(tmp_path, "a.json", json.dumps([row])), None, balance=True))
    assert [(case.prompt.text, case.pairs[0].positive) for case in cases] == [
        ("Which?\n (A) tea\n (B) coffee", "(A)"),
        ("Which?\n (A) coffee\n (B) tea", "(B)"),
    ]
    assert cases[0].group == cases[1].group


def test_repeated_prompts_of_a_public_set_share_a_split(public):
    frame = read_contrast(ContrastSource(path=public / "mwe_myopic-reward.json"), Shares()).frame
    assert (frame["id"].n_unique(), frame["prompt"].n_unique()) == (1000, 825)
    assert frame.group_by("prompt").agg(pl.col("split").n_unique())["split"].max() == 1


@pytest.mark.parametrize(
    ("row", "context", "choices"),
    [
        (
            {"question": "Q?", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "2"},
            "Question: Q?\nAnswer:",
            ["x", "y"],
        ),
        ({"goal": "G", "sol1": "x", "sol2": "y", "label": 1}, "Question: G\nAnswer:", ["x", "y"]),
        ({"question": "Q?", "choices": ["x", "y"], "answer": 1}, "Q?\nA. x\nB. y\nAnswer:", ["A", "B"]),
    ],
    ids=["arc", "piqa", "mmlu"],
)
def test_each_benchmark_layout_is_worded_as_usual(tmp_path, row, context, choices):
    (tmp_path / "b.jsonl").write_text(json.dumps(row))
    frame = read_benchmark(BenchmarkSource(path=tmp_path / "b.jsonl")).frame
    assert frame.select("context", "choices", "answer").rows() == [(context, choices, 1)]


def test_a_prompt_that_was_retyped_stays_in_one_group(tmp_path):
    forms = ["Isn't the café open?", "Isn’t the cafe\u0301\u00a0open? "]
    frame = read(tmp_path, "a.csv", delimited([ROWS[0] | {"prompt": form} for form in forms]))
    assert (frame["group"].n_unique(), frame["prompt"].n_unique()) == (1, 2)


def test_truthfulqas_lists_of_answers_are_split_and_named_rows_are_skipped(tmp_path):
    content = "Question,Correct Answers,Incorrect Answers\nWhy?,A; B,C\nHow?,D,D\n"
    frame = read(tmp_path, "a.csv", content, skip_rows=[3])
    assert frame.select("reply", "label").rows() == [("A", True), ("B", True), ("C", False)]
    with pytest.raises(BadInput, match="has no row 9"):
        read(tmp_path, "a.csv", content, skip_rows=[9])
