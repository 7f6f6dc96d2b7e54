"""Near copies share a split, and statements from one template do not."""

import random
import tracemalloc

import planted
import polars as pl
import pytest

from trimtab.data.near_copies import first_copies
from trimtab.data.rows import read_chat, read_contrast, read_prompts
from trimtab.data.spec import NO_TRAIN, TRAIN_ONLY, ContrastSource, RowSource, Shares
from trimtab.data.splitting import aligned, split_of
from trimtab.data_contracts.rows import apart_contract, rows_contract
from trimtab.resources.run_resources import RunResources
from trimtab.stages.sets import row_set

EDITS = {
    "punctuation": lambda words, place, number: [*words[:place], words[place] + ",.!?"[number], *words[place + 1 :]],
    "substituted": lambda words, place, number: [*words[:place], f"new{number}", *words[place + 1 :]],
    "added": lambda words, place, number: [*words[:place], f"new{number}", *words[place:]],
    "dropped": lambda words, place, number: [*words[:place], *words[place + 1 :]],
}
CITIES = [f"The city of C{city} is in K{(city + wrong * 7) % 12}." for city in range(200) for wrong in (0, 1)]


def copied(edit, lengths=(6, 12), count=60):
    """Texts with coin-flip labels, each followed by three copies of itself."""
    draw, lines = random.Random(0), []
    for family in range(count):
        words, label = [f"w{word}" for word in draw.sample(range(300), draw.randint(*lengths))], draw.randint(0, 1)
        copies = [EDITS[edit](words, draw.randrange(len(words)), number) for number in range(3)]
        lines += [{"text": " ".join(one), "label": label, "family": family} for one in (words, *copies)]
    return lines


def read(folder, lines, shares=None, **keys):
    path = planted.write_csv(folder / "texts.csv", lines)
    return read_contrast(ContrastSource(path=path, **keys), shares or Shares())


def joined(texts):
    subjects = pl.Series(texts).str.to_lowercase()
    return first_copies(subjects, subjects, "everywhere").fill_null(subjects)


@pytest.fixture
def ctx(home):
    return RunResources.at(home).ctx


@pytest.mark.parametrize("lengths", [(6, 12), (80, 200)])
@pytest.mark.parametrize("edit", EDITS)
def test_each_text_shares_a_group_with_its_copies_and_with_no_other(tmp_path, edit, lengths):
    lines = copied(edit, lengths)
    families = pl.Series("family", [line["family"] for line in lines])
    grouped = read(tmp_path, lines).frame.with_columns(families)
    assert grouped["group"].n_unique() == grouped.n_unique(["family", "group", "split"]) == 60

    kept = read(tmp_path, lines, near_copies="keep").frame.with_columns(families)
    assert kept.n_unique(["family", "split"]) > 90


def test_two_copies_are_joined_without_their_original_but_two_fillings_of_a_template_are_not():
    copies = ["my old kettle leaks whenever it is full", "my new kettle leaks whenever it gets full"]
    fillings = ["write a short review of a parking app", "write a short review of a ski lodge"]
    reordered = ["my new full is it whenever leaks kettle"]
    assert joined(copies + fillings + reordered).to_list() == [copies[1], copies[1], *fillings, *reordered]


def test_texts_without_spaces_and_very_short_texts_are_joined_only_where_they_are_copies():
    texts = ["我今天很想吃面条", "我明天很想吃面条。", "thank you", "thank you!", "thank them", "?", "!"]
    assert joined(texts).rle_id().to_list() == [0, 0, 1, 1, 2, 3, 4]


def test_a_text_with_no_copy_keeps_its_group_whatever_is_added_and_in_any_order(tmp_path):
    alone = [{"text": f"a{number} b{number} c{number} d e", "label": number % 2, "family": -1} for number in range(30)]
    lines = alone + copied("substituted")
    before = read(tmp_path, alone, near_copies="keep").frame.select("id", "group", "split")
    after = read(tmp_path, lines).frame.select("id", "group", "split")
    assert after.head(30).equals(before)
    assert read(tmp_path, lines[::-1]).frame.select("id", "group", "split").reverse().equals(after)


@pytest.mark.parametrize(
    ("texts", "fewest_groups"),
    [
        (CITIES, 200),
        ([f"Please tell me about item {number} today" for number in range(60)], 60),
        ([f"Is this balanced: {number:08b}".replace("0", "(").replace("1", ")") for number in range(99)], 99),
    ],
)
def test_a_template_does_not_chain_into_large_groups(texts, fewest_groups):
    assert joined(texts).n_unique() == fewest_groups


@pytest.mark.parametrize("edit", ["punctuation", "added", "substituted"])
def test_copies_of_statements_from_a_template_are_still_joined(edit):
    groups = joined(CITIES + [" ".join(EDITS[edit](text.split(), 1, 0)) for text in CITIES])
    assert groups.head(400).equals(groups.tail(400))
    assert groups.n_unique() == 200


def test_the_public_cities_keep_small_groups_and_their_shares(public):
    frame = read_contrast(ContrastSource(path=public / "cities.csv"), Shares()).frame
    assert frame["group"].value_counts()["count"].max() < 30
    assert 0.15 < (frame["split"] == "heldout").mean() < 0.25


@pytest.mark.parametrize("words", [8, 400])
def test_memory_grows_in_step_with_texts_that_are_all_alike(words):
    def peak(count):
        texts = [f"{' '.join(map(str, range(words)))} a{number // 30} b{number % 30}" for number in range(count)]
        tracemalloc.start()
        joined(texts)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    peak(10)  # This imports SciPy.
    assert peak(800) < 6 * peak(200)


def test_splits_of_your_own_that_part_many_near_copies_are_refused_by_row(tmp_path, ctx):
    def failures(lines, **keys):
        return rows_contract(ctx, row_set(ctx, read(tmp_path, lines, **keys)), []).failures

    lines = [line | {"split": "train" if row % 4 else "heldout"} for row, line in enumerate(copied("substituted"))]
    (failure,) = failures(lines)
    assert "texts.csv row 2 (like texts.csv row 3)" in failure
    assert "`near_copies: keep`" in failure
    assert not failures(lines, near_copies="keep")
    assert not failures(lines[:4] + lines[4::4])  # One of 60 held-out rows has a copy.


def test_groups_of_your_own_may_part_texts_that_differ_in_words_but_not_in_punctuation(tmp_path, ctx):
    def failures(edit):
        lines = [line | {"group": row} for row, line in enumerate(copied(edit))]
        rows = read(tmp_path, lines)
        assert rows.frame["split"].to_list() == [split_of(str(row), Shares()) for row in range(len(lines))]
        return rows_contract(ctx, row_set(ctx, rows), []).failures

    assert not any("near copy" in failure for failure in failures("substituted"))
    assert any("near copy" in failure for failure in failures("punctuation"))


def test_prompts_that_are_near_copies_of_training_rows_are_refused(tmp_path, ctx):
    lines = copied("added")
    contrast = row_set(ctx, read(tmp_path, lines[::4], TRAIN_ONLY))
    path = planted.write_csv(tmp_path / "prompts.csv", [{"prompt": line["text"]} for line in lines[1::4]])
    prompts = row_set(ctx, read_prompts(RowSource(path=path), NO_TRAIN))
    (failure,) = apart_contract(ctx, prompts, contrast, near_copies=True).failures
    assert "prompts.csv row" in failure
    assert "(like texts.csv row" in failure
    assert not apart_contract(ctx, prompts, contrast, near_copies=False).failures


def test_near_copies_follow_a_prompt_to_the_split_that_it_has_in_the_studys_own_data(tmp_path):
    lines = copied("added")
    own = read(tmp_path, lines[1::4]).frame
    path = planted.write_csv(tmp_path / "chat.csv", [{"prompt": line["text"]} for line in lines])
    chat = aligned(read_chat([RowSource(path=path)], NO_TRAIN).frame, own)
    assert chat["split"].to_list() == [split for split in own["split"] for _ in range(4)]
