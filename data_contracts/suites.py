"""trimtab's own Great Expectations suites. Importing this module imports that library, which takes seconds.

An expectation's `description` completes the sentence "Expected that ...", and its `meta` holds the remedy.
"""

from collections.abc import Sequence
from typing import Any

import great_expectations.expectations as gxe
from great_expectations import ExpectationSuite

from trimtab.data.splitting import SPLITS
from trimtab.stats.verdict import FEWEST_GROUPS as FEWEST_GROUPS_FOR_AN_INTERVAL

FEWEST_GROUPS = 2
MOST_NEAR_COPIES = 0.05
"""The share of held-out rows that may have a near copy elsewhere. Public data sets have a few by chance."""


def _stating(description: str, remedy: str) -> dict[str, Any]:
    return {"description": description, "severity": "critical", "meta": {"remedy": remedy}}


def _no_empty_text(columns: Sequence[str]) -> list[Any]:
    about = _stating("no text is empty", "Fill in or remove these rows.")
    return [gxe.ExpectColumnValueLengthsToBeBetween(column=column, min_value=1, **about) for column in columns]


def texts(columns: Sequence[str]) -> ExpectationSuite:
    """For a side set's text columns, with the white space around each text removed."""
    return ExpectationSuite("texts", _no_empty_text(columns))


def rows(text_columns: Sequence[str]) -> ExpectationSuite:
    """For a data set's labels and text columns, with the white space around each text removed."""
    has_columns = gxe.ExpectTableColumnsToMatchSet(
        column_set=["prompt", "reply", "label"],
        exact_match=False,
        **_stating("every role has its column", "Name the columns in the study."),
    )
    has_rows = gxe.ExpectTableRowCountToBeBetween(min_value=1, **_stating("there are rows", "Add some."))
    return ExpectationSuite("rows", [has_columns, has_rows, *_no_empty_text(text_columns)])


def groups() -> ExpectationSuite:
    """For the distinct pairs of `group` and `split`. A group that is in two splits stands in two such pairs."""
    has_group = gxe.ExpectColumnValueLengthsToBeBetween(
        column="group", min_value=1, **_stating("every row has a group", "Fill in the group column.")
    )
    has_known_split = gxe.ExpectColumnValuesToBeInSet(
        column="split",
        value_set=list(SPLITS),
        **_stating(
            "every split is train, select or heldout",
            "Use those three words, or say `split: null` to have the rows split for you.",
        ),
    )
    has_one_split = gxe.ExpectColumnValuesToBeUnique(
        column="group", **_stating("no group is in two splits", "That is a leak. Give each group one split.")
    )
    return ExpectationSuite("groups", [has_group, has_known_split, has_one_split])


def prompts() -> ExpectationSuite:
    """For the distinct pairs of `prompt_hash` and `split`."""
    about = _stating(
        "no prompt or statement is in two splits",
        "That is a leak. Put rows that share a prompt or statement in one group and one split.",
    )
    return ExpectationSuite("prompts", [gxe.ExpectColumnValuesToBeUnique(column="prompt_hash", **about)])


def labels() -> ExpectationSuite:
    """For the distinct pairs of `example_hash` and `label`."""
    about = _stating("no example is labelled both ways", "Keep one label, or name the rows under `skip_rows`.")
    return ExpectationSuite("labels", [gxe.ExpectColumnValuesToBeUnique(column="example_hash", **about)])


def splits(*, labelled: bool) -> ExpectationSuite:
    """For a table with the number of `groups` and of `classes` in each split."""
    has_groups = gxe.ExpectColumnValuesToBeBetween(
        column="groups",
        min_value=FEWEST_GROUPS,
        **_stating(f"each split has at least {FEWEST_GROUPS} groups", "Add rows, or use finer groups."),
    )
    has_classes = gxe.ExpectColumnValuesToBeInSet(
        column="classes", value_set=[2], **_stating("each split has both classes", "Add rows of the missing class.")
    )
    return ExpectationSuite("splits", [has_groups, has_classes] if labelled else [has_groups])


def unseen(statement: str) -> ExpectationSuite:
    """For rows with a column `also_in`, which names a row of another data set that has the same prompt."""
    about = _stating(statement, "That is a leak. Remove them from one of the files.")
    return ExpectationSuite("unseen", [gxe.ExpectColumnValuesToBeNull(column="also_in", **about)])


def near_copies() -> ExpectationSuite:
    """For held-out rows with a column `also_in`, which names a near copy that is fitted or chosen on."""
    about = _stating(
        f"at most {MOST_NEAR_COPIES:.0%} of the held-out rows have a near copy that is fitted or chosen on",
        "That is a leak. Give near copies one group and one split, or remove them. If the texts only follow one "
        "template, say `near_copies: keep`.",
    )
    are_apart = gxe.ExpectColumnValuesToBeNull(column="also_in", mostly=1 - MOST_NEAR_COPIES, **about)
    return ExpectationSuite("near_copies", [are_apart])


def prompts_alone() -> ExpectationSuite:
    """For the `reply` column of the rows that an edit's gate is fitted on."""
    about = _stating(
        "a gate's rows are prompts with no replies",
        "It decides before any reply exists. Name the column with `prompt: COLUMN`.",
    )
    return ExpectationSuite("prompts_alone", [gxe.ExpectColumnValuesToBeNull(column="reply", **about)])


def samples() -> ExpectationSuite:
    """For the `prompt` and `reply` columns of a fine-tune's samples."""
    has_reply = _stating(
        "every sample has a reply to train on",
        "End each conversation with the assistant's turn, or name the column of replies with `text: COLUMN`.",
    )
    has_prompt = _stating("every sample has a prompt", "Name the column of prompts with `prompt: COLUMN`.")
    expectations = [
        gxe.ExpectColumnValuesToNotBeNull(column="reply", **has_reply),
        gxe.ExpectColumnValuesToNotBeNull(column="prompt", **has_prompt),
    ]
    return ExpectationSuite("samples", expectations)


def samples_unseen() -> ExpectationSuite:
    """For samples with a column `also_in`, which names a held-out row that has the same prompt or a near copy."""
    about = _stating(
        "no sample has a held-out prompt of the study, or a near copy of one",
        "That is a leak. Remove these samples, or name them under `skip_rows`. If the texts only follow one template, "
        "say `near_copies: keep`.",
    )
    return ExpectationSuite("samples_unseen", [gxe.ExpectColumnValuesToBeNull(column="also_in", **about)])


def enough_groups() -> ExpectationSuite:
    """For the number of `groups` in a side set whose figures need an interval."""
    fewest = FEWEST_GROUPS_FOR_AN_INTERVAL
    about = _stating(
        f"it has {fewest} groups or more", "Its intervals resample groups, so add rows or name a finer `group`."
    )
    has_groups = gxe.ExpectColumnValuesToBeBetween(column="groups", min_value=fewest, **about)
    return ExpectationSuite("enough_groups", [has_groups])


def lengths(context: int) -> ExpectationSuite:
    """For each row's number of `tokens`, and whether the two sides of its pair are `alike`."""
    fits = gxe.ExpectColumnValuesToBeBetween(
        column="tokens",
        min_value=1,
        max_value=context,
        **_stating(f"every row and its reply fit the model's context of {context} tokens", "Shorten or remove them."),
    )
    sides_differ = gxe.ExpectColumnValuesToBeInSet(
        column="alike",
        value_set=[0],
        **_stating("the two sides of a pair differ in their tokens", "The model cannot tell them apart."),
    )
    return ExpectationSuite("lengths", [fits, sides_differ])


def activations() -> ExpectationSuite:
    """For the number of examples at each layer whose activations are `not_finite`."""
    about = _stating(
        "every activation is finite",
        "The model overflows or its weights are broken. Try `dtype: bfloat16` or `float32`.",
    )
    is_finite = gxe.ExpectColumnValuesToBeInSet(column="not_finite", value_set=[0], **about)
    return ExpectationSuite("activations", [is_finite])


def directions(width: int) -> ExpectationSuite:
    """For the `width` and the `norm` of each direction that is not zero."""
    remedy = "The extractor is at fault."
    has_directions = gxe.ExpectTableRowCountToBeBetween(
        min_value=1,
        **_stating("some direction is not zero", "The two classes have the same mean at every layer that was read."),
    )
    has_width = gxe.ExpectColumnValuesToBeInSet(
        column="width", value_set=[width], **_stating(f"every direction has the model's width of {width}", remedy)
    )
    is_finite = gxe.ExpectColumnValuesToNotBeNull(column="norm", **_stating("every direction is finite", remedy))
    return ExpectationSuite("directions", [has_directions, has_width, is_finite])
