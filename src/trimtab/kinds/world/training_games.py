"""The games of Othello that an untrained model learns from."""

from pathlib import Path

import numpy as np
import polars as pl

from trimtab.core.hashing import digest
from trimtab.core.result import Result
from trimtab.data.spec import Shares
from trimtab.data.splitting import split_of
from trimtab.kinds.world.othello_rules import NO_MOVE, Board
from trimtab.stages.sets import ROWS, Tabular
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_GAMES_AT_ONCE = 8192
_STREAM = 1
"""It keeps these random numbers apart from those of the labelled games."""


class GameCount(Result):
    games: int


class TrainingGames(Tabular):
    result: GameCount
    leaves_out_heldout_rows = True


def place_of_game(text: str) -> tuple[str, str]:
    """A game's group and split. They follow from its moves alone, so they are the same wherever it turns up."""
    group = digest(text)[:16]
    return group, split_of(group, Shares())


@stage(TrainingGames, role="prepare")
def training_games(ctx: StageContext, folder: Path, size: int, count: int, seed: int) -> GameCount:
    """Random games. One that would be a select or held-out game is left out."""
    board, random = Board(size), np.random.default_rng([seed, _STREAM])
    names = board.names
    texts: list[str] = []
    while len(texts) < count:
        games = board.random_games(min(count, _GAMES_AT_ONCE), random).moves.tolist()
        played = (" ".join(names[move] for move in moves if move != NO_MOVE) for moves in games)
        texts += [text for text in played if place_of_game(text)[1] == "train"]
        ctx.progress.tell("Playing games", min(len(texts), count), count)
    pl.select(prompt=pl.lit(None, pl.String), reply=pl.Series(texts[:count])).write_parquet(folder / ROWS)
    return GameCount(games=count)
