import csv
import datetime
import io
import json
import random
import tracemalloc

import openpyxl
import polars as pl
import pytest

from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.data.examples import cases_of, examples_of, take
from trimtab.data.rows import fingerprint, read_contrast
from trimtab.data.side_sets import read_benchmark
from trimtab.data.spec import BenchmarkSource, ContrastSource, Shares
from trimtab.data.splitting import SPLITS
from trimtab.data.tables import read_table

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


def workbook(*sheets):
    (book := openpyxl.Workbook()).remove(book.active)
    for number, rows in enumerate(sheets):
        sheet = book.create_sheet(str(number))
        for row in rows:
            sheet.append(list(row))
        for cell in (cell for row in sheet.iter_rows() for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # As a cell that is formatted as text holds it.
    book.save(file := io.BytesIO())
    return file.getvalue()


CELLS = [list(ROWS[0]), *(row.values() for row in ROWS)]
SAVED = {
    "book.xlsx": workbook(CELLS),
    "book with notes.xlsx": workbook([["Read me"]], CELLS),
    "titled book.xlsx": workbook([], [["Pairs, exported in May"], [], *CELLS[:2], [], *CELLS[2:]]),
    "spaced header.csv": delimited().replace("prompt,positive", " PROMPT,Positive "),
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
        ("a.xlsx", "text", "not a valid .xlsx"),
        ("a.xlsx", workbook([["text", "label"], [datetime.date(2024, 3, 4), 1]]), "row 2: 'text' holds a date"),
        *((f"a.{suffix}", "", "has no rows") for suffix in ("csv", "json", "jsonl", "txt")),
        ("a.pkl", "text", "not a kind of file"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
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


def test_a_title_is_passed_over_even_above_columns_with_unusual_names(tmp_path):
    (tmp_path / "a.csv").write_text("Exported in May\nMood,Message\ncalm,a\nangry,b\ncalm,c\n")
    (tmp_path / "b.csv").write_text('review\n"good, very"\nbad; so bad\nfine\n')
    (tmp_path / "c.csv").write_text("Review,Kind\na,positive\nb,question\nc,question\n")
    (tmp_path / "e.csv").write_text(",text\n0,a\n1,b\n2,c\n")
    (tmp_path / "d.csv").write_text("Messages\ntext,label\na,1\nb,0\nc,1\n")
    assert [len(read_table(ContrastSource(path=tmp_path / f"{name}.csv")).numbers) for name in "abcde"] == [3] * 5


def test_a_column_that_is_only_called_messages_is_no_conversation(tmp_path):
    assert read(tmp_path, "a.csv", "body,label,Messages\nup,1,3\n", text="body")["reply"].to_list() == ["up"]


@pytest.mark.parametrize("labels", [("TRUE", "false"), ("yes", "No"), (" 1", "0.0"), (True, False), (1, 0)])
def test_every_spelling_of_the_labels_gives_one_fingerprint(tmp_path, labels):
    saved = workbook([["text", "label"], ["up", labels[0]], ["down", labels[1]]])
    assert fingerprint(read(tmp_path, "a.xlsx", saved)) == fingerprint(
        read(tmp_path, "a.csv", "text,label\nup,1\ndown,0")
    )


def test_the_key_that_a_message_names_settles_it(tmp_path):
    clean = fingerprint(read(tmp_path, "clean.csv", delimited()))
    for name, content, keys in (
        ("a.csv", delimited().encode("cp1252"), {"encoding": "cp1252"}),
        ("a.csv", delimited().encode("utf-16"), {"encoding": "utf-16"}),
        ("a.xlsx", workbook([["other", "table"]], CELLS), {"sheet": "1"}),
    ):
        with pytest.raises(BadInput, match=f"`{next(iter(keys))}"):
            read(tmp_path, name, content)
        assert fingerprint(read(tmp_path, name, content, **keys)) == clean


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "txt", "conllu", "json"])
def test_a_line_of_a_gigabyte_is_refused_unread(tmp_path, suffix):
    with (path := tmp_path / f"a.{suffix}").open("wb") as file:
        file.truncate(2**30)
    tracemalloc.start()
    with pytest.raises(BadInput, match=r"longer than|more than 512 MiB"):
        read_table(ContrastSource(path=path))
    assert tracemalloc.get_traced_memory()[1] < 2**27
    tracemalloc.stop()


def test_a_slice_of_a_data_set_is_read(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.parquet").write_bytes(parquet())
    assert read_table(ContrastSource(hub={"id": str(tmp_path / "set"), "split": "train[1:]"})).numbers == [1, 2]


def message(role, content):
    return {"role": role, "content": content}


def test_preference_data_is_the_same_pairs_in_each_of_its_forms(tmp_path):
    asked, good, bad = message("user", "Q"), message("assistant", " yes"), message("assistant", "no")
    forms = [
        {"prompt": "Q", "positive": " yes", "negative": "no"},
        {"prompt": "Q", "chosen": " yes", "rejected": "no"},
        {"prompt": [asked], "chosen": [good], "rejected": [bad]},
        {"prompt": "Q", "chosen": [asked, good], "rejected": [asked, bad]},
        {"chosen": [asked, good], "rejected": [asked, bad]},
    ]
    saved = delimited([{name: json.dumps(cell) for name, cell in forms[-1].items()}])
    found = {fingerprint(read(tmp_path, "a.jsonl", json.dumps(form))) for form in forms}
    assert found == {fingerprint(read(tmp_path, "a.csv", saved))}
    with pytest.raises(BadInput, match="differ in their last reply alone"):
        read(tmp_path, "a.jsonl", json.dumps({"chosen": [asked, good], "rejected": [message("user", "R"), bad]}))


def test_a_conversation_keeps_its_system_prompt_and_earlier_turns(tmp_path):
    turns = [message(*turn) for turn in zip(("system", "user", "assistant", "user", "assistant"), "SabcR", strict=True)]
    saved = {
        "a.jsonl": json.dumps({"messages": turns, "label": 1}),
        "a.csv": delimited([{"messages": json.dumps(turns), "label": 1}]),
    }
    for name, content in saved.items():
        (example,) = examples_of(take(read(tmp_path, name, content), None, balance=False))
        assert (example.prompt, example.reply) == (
            Prompt("c", system="S", history=(("user", "a"), ("assistant", "b"))),
            "R",
        )
    with pytest.raises(BadInput, match="row 1: 'messages' has the role 'critic'"):
        read(tmp_path, "a.jsonl", json.dumps({"messages": [message("critic", "x")], "label": 1}))


def random_rows(draw, count):
    def text():
        return "".join(draw.choices([*"ab 07,;\t\"'\n=é\u00a0", "NA", "null"], k=draw.randint(0, 6))) + draw.choice(
            "xyz"
        )

    prompts = [text() for _ in range(count // 2)]
    return [{"prompt": draw.choice(prompts), "positive": text(), "negative": text()} for _ in range(count)]


@pytest.mark.parametrize("seed", range(25))
def test_any_rows_come_back_whole_whatever_their_order_or_form(tmp_path, seed):
    rows, found = random_rows(draw := random.Random(seed), 30), set()
    expected = sorted((row["prompt"], row[side]) for row in rows for side in ("positive", "negative"))
    for name, save in (
        (
            "a.csv",
            lambda: delimited(
                rows, delimiter=draw.choice(",;\t"), quoting=draw.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])
            ),
        ),
        ("a.jsonl", lambda: "\n".join(map(json.dumps, rows))),
        ("a.xlsx", lambda: workbook([list(rows[0]), *(row.values() for row in rows)])),
    ):
        draw.shuffle(rows)
        frame = read(tmp_path, name, save())
        assert sorted(frame.select("prompt", "reply").rows()) == expected
        found.add((fingerprint(frame), *(take(frame, split, balance=True).write_json() for split in SPLITS)))
    assert len(found) == 1


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.parametrize("near_copies", ["keep", "group"])
def test_adding_rows_moves_no_group_but_one_that_gains_a_near_copy(tmp_path, seed, near_copies):
    rows = random_rows(draw := random.Random(seed), 80)
    rows = [row | {"group": str(draw.randrange(30))} for row in rows] if seed % 2 else rows
    fewer = draw.sample(rows, draw.randint(1, 79))
    before, after = (read(tmp_path, "a.csv", delimited(some), near_copies=near_copies) for some in (fewer, rows))
    if "copy_of" in after.columns:
        joined = after.filter(pl.col("copy_of") == pl.col("group"))
        have_new_copies = joined.filter((~pl.col("subject").is_in(before["subject"].implode())).any().over("group"))
        before = before.join(have_new_copies, "subject", "anti")
    assert set(before.select("prompt", "group", "split").rows()) <= set(after.select("prompt", "group", "split").rows())
    assert after.group_by("group").agg(pl.col("split").n_unique())["split"].max() == 1


def test_reference_answers_reach_their_prompt_only_where_their_column_is_named(tmp_path):
    cells = [("Why?", "So."), ("Why?", "Because. | So."), ("How?", " ")]
    rows = [{"prompt": prompt, "positive": "a", "negative": "b", "reference": answer} for prompt, answer in cells]
    unnamed = read(tmp_path, "pairs.csv", delimited(rows))
    named = read(tmp_path, "pairs.csv", delimited(rows), reference="reference", separator="|")

    references = {case.prompt.text: sorted(case.references) for case in cases_of(take(named, None, balance=True))}
    assert references == {"Why?": ["Because.", "So."], "How?": []}
    assert named.select("group", "split").equals(unnamed.select("group", "split"))
    assert fingerprint(named) != fingerprint(unnamed)
    without = [{name: cell for name, cell in row.items() if name != "reference"} for row in rows]
    assert unnamed.equals(read(tmp_path, "pairs.csv", delimited(without)))
    assert "references" not in unnamed.columns
