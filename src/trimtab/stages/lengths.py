"""Count the tokens of a file's rows, for the contract that they fit the model and that a pair's sides differ.

Rendering and tokenizing a million conversations would take many minutes. So a row is counted unless a cheaper test
shows that it meets the contract.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations, zip_longest
from pathlib import Path
from typing import NamedTuple, get_args

import polars as pl

from trimtab.core.example import Prompt, Where
from trimtab.core.result import Result
from trimtab.data.conversations import prompt_of
from trimtab.data.examples import with_history
from trimtab.data.side_texts import teacher_forced
from trimtab.model.tokens import Encoder
from trimtab.stages.model import Model
from trimtab.stages.sets import RowSet, SideSets, Tabular
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_ROW = ["source", "row"]
_ALWAYS_COUNTED = 2000
"""The lines at the start of a table that are counted whatever the cheaper tests say."""
_TOKENS_PER_BYTE = 2
"""A token holds at least one byte. The factor allows for a chat template that prints a text twice."""
_GROWTH_UNDER_NORMALISATION = 11
"""The most that Unicode normalisation multiplies the bytes of a character by. ASCII does not grow."""
_WORDS_REMEMBERED = 2**18
_WORD = r"[^\s\x1c-\x1f]+"
"""What `str.split` takes for a word."""


class _Line(NamedTuple):
    source: str
    row: int
    prompt: Prompt
    reply: str
    generates: bool
    """Whether a reply will be generated for the prompt, besides the given one."""
    span: tuple[int, int] | None = None


def _most_tokens(column: str) -> pl.Expr:
    """An upper bound on the number of tokens in each of a column's texts."""
    size = pl.col(column).str.len_bytes().cast(pl.Int64)
    continuation_bytes = size - pl.col(column).str.len_chars()
    most_bytes_outside_ascii = 2 * continuation_bytes
    return (_TOKENS_PER_BYTE * (size + (_GROWTH_UNDER_NORMALISATION - 1) * most_bytes_outside_ascii)).fill_null(0)


def _possibly_alike(table: pl.DataFrame, encoder: Encoder) -> pl.DataFrame:
    """The rows with two replies that may have the same tokens, as when they differ only in case or unknown words.

    Two replies are known to differ once their words, tokenized one at a time, give two different tokens.
    """

    @lru_cache(_WORDS_REMEMBERED)
    def tokens_of(word: str) -> list[int]:
        return encoder.tokenizer.encode(word, add_special_tokens=False, verbose=False)

    def differ(first: str, second: str) -> bool:
        for one, other in zip_longest(first.split(), second.split(), fillvalue=""):
            if one != other and tokens_of(one) != tokens_of(other):
                # Where one word's tokens only extend the other's, the next word may make up the difference.
                return any(mine != theirs for mine, theirs in zip(tokens_of(one), tokens_of(other), strict=False))
        return False

    replies = table["reply"]
    first_words = replies.str.extract(_WORD, 0)
    first_token_of = {word: tokens[0] for word in first_words.drop_nulls().unique() if (tokens := tokens_of(word))}
    first_tokens = first_words.replace_strict(first_token_of, default=None, return_dtype=pl.Int64)
    lines = table.select(*_ROW, first_token=first_tokens).with_row_index("line").filter(replies.is_not_null())
    # Most replies differ at their first token, which settles their rows without a loop.
    start_alike = pl.col("first_token").is_null() | ~pl.struct(*_ROW, "first_token").hash().is_first_distinct()
    rows = lines.join(lines.filter(start_alike), _ROW, "semi").group_by(_ROW).agg("line")
    rows = rows.filter(pl.col("line").list.len() > 1)
    doubtful = []
    for part in rows.iter_slices():
        texts = iter(replies.gather(part["line"].explode()).to_list())
        for count in part["line"].list.len():
            own = [next(texts) for _ in range(count)]
            doubtful.append(not all(differ(*pair) for pair in combinations(own, 2)))
    return rows.filter(pl.Series(doubtful, dtype=pl.Boolean)).select(_ROW)


def _lines(table: pl.DataFrame, encoder: Encoder, free_tokens: int) -> Iterator[_Line]:
    """The lines of the rows that may break the contract. `free_tokens` is the room that a row's own texts have."""
    table = with_history(table)
    may_be_refused = pl.any_horizontal(
        pl.int_range(pl.len()) < _ALWAYS_COUNTED,
        _most_tokens("prompt") + _most_tokens("reply") > free_tokens,
        pl.col("history").is_not_null(),  # The chat template may reject its turns.
        pl.col("start").is_not_null(),  # The tokenizer may have no token for its span.
    )
    doubtful = pl.concat([table.filter(may_be_refused).select(_ROW), _possibly_alike(table, encoder)])
    counted = table.select(*_ROW, "prompt", "history", "reply", "start", "end")
    counted = counted.join(doubtful, _ROW, "semi", maintain_order="left")
    for source, row, prompt, history, reply, start, end in counted.iter_rows():
        span = None if start is None else (start, end)
        yield _Line(source, row, prompt_of(prompt, history), reply or "", True, span)


def _side_lines(sets: SideSets, encoder: Encoder, free_tokens: int) -> Iterator[_Line]:
    for name in sets.names:
        table = sets.table(name)
        if "split" in table.columns:
            yield from _lines(table, encoder, free_tokens)
        for line in teacher_forced(name, table):
            yield _Line(table["source"][0], line.row, line.prompt, line.reply, False)


@stage(Tabular, role="prepare")
def lengths(
    ctx: StageContext, folder: Path, model: Model, rows: RowSet | SideSets, new_tokens: int, ask: str | None
) -> Result:
    """For each row that was counted: the most tokens that it takes, and how many of its replies repeat another's."""
    encoder, sample = model.encoder(ctx), Prompt("?")
    template_tokens = len(encoder.encode(sample))
    asked = [sample.told(ask, where) for where in get_args(Where)] if ask else []
    asking_tokens = [len(encoder.encode(prompt)) - template_tokens for prompt in asked]
    room = new_tokens + max(asking_tokens, default=0)
    free_tokens = model.result.context - room - _TOKENS_PER_BYTE * len(encoder.encode(sample, "?"))
    if isinstance(rows, RowSet):
        lines = _lines(rows.rows, encoder, free_tokens)
    else:
        lines = _side_lines(rows, encoder, free_tokens)

    longest: dict[tuple[str, int], int] = defaultdict(int)
    forms: dict[tuple[str, int], list[int]] = defaultdict(list)
    for line in lines:
        key = line.source, line.row
        tokens = encoder.spanned(line.reply, line.span)[0] if line.span else encoder.encode(line.prompt, line.reply)
        prompt_tokens = tokens.prompt_length if line.prompt.chat else len(tokens)
        longest[key] = max(longest[key], len(tokens), prompt_tokens + room if line.generates else 0)
        if line.generates and line.reply:
            forms[key].append(hash(tokens.ids))
    counts = [(*key, count, len(forms[key]) - len(set(forms[key]))) for key, count in longest.items()]
    schema = {"source": pl.String, "row": pl.Int64, "tokens": pl.Int64, "alike": pl.Int64}
    pl.DataFrame(counts, schema=schema, orient="row").write_parquet(folder / "rows.parquet")
    return Result()
