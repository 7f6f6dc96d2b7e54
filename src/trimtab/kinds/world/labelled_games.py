"""Games of Othello as labelled sequences: the board and the legal moves after each move, and one flipped square."""

from functools import lru_cache
from itertools import compress

import numpy as np
from jaxtyping import Bool, Int

from trimtab.data.rows import Rows
from trimtab.kinds.world.othello_rules import NO_MOVE, Board, Games, as_set
from trimtab.kinds.world.sequences import Change, LabelledSequence, Line, as_rows
from trimtab.kinds.world.spec import BLACK_OR_WHITE, MINE_OR_THEIRS
from trimtab.kinds.world.training_games import place_of_game

_LABELS = {MINE_OR_THEIRS: ("empty", "mine", "theirs"), BLACK_OR_WHITE: ("empty", "black", "white")}
_GAMES, _SQUARES, _MOVES = 0, 2, 3
"""The streams of random numbers. Each has a row for each game, so that more games leave the first as they were."""


def _boards(board: Board, games: Games, labelling: str) -> Int[np.ndarray, "games moves squares"]:
    """The index of each square's label."""
    first, second = games.mine, games.theirs
    if labelling == BLACK_OR_WHITE:
        first, second = np.where(games.black_is_next, [first, second], [second, first])
    return board.unpacked(first) + np.int8(2) * board.unpacked(second)


def _flips(board: Board, games: Games, seed: int) -> list[tuple[int, int, Bool[np.ndarray, " squares"]] | None]:
    """For each game, a move's index, a disc to flip after it, and the moves that are then legal.

    A random disc is tried after every move. Of those that change the legal moves and leave some, a random one is taken.
    """
    shape = games.moves.shape
    squares = board.draw(games.mine | games.theirs, np.random.default_rng([seed, _SQUARES]).random(shape))
    disc = as_set(squares)
    before, after = board.legal(games.mine, games.theirs), board.legal(games.mine ^ disc, games.theirs ^ disc)
    matters = (before != after) & (before != 0) & (after != 0)
    moves = np.where(matters, np.random.default_rng([seed, _MOVES]).random(shape), -1).argmax(axis=1)
    return [
        (int(move), int(squares[game, move]), board.unpacked(after[game])[move]) if matters[game, move] else None
        for game, move in enumerate(moves)
    ]


@lru_cache(maxsize=1)  # Every step of a run reads its sources again.
def labelled_games(size: int, count: int, seed: int, labellings: tuple[str, ...]) -> Rows:
    board = Board(size)
    names = board.names
    games = board.random_games(count, np.random.default_rng([seed, _GAMES]))
    legal = board.unpacked(board.legal(games.mine, games.theirs))
    boards = {name: _boards(board, games, name) for name in labellings}
    words = {name: np.array(_LABELS[name], dtype=object) for name in labellings}

    lines = []
    for game, flip in enumerate(_flips(board, games, seed)):
        steps = [names[move] for move in games.moves[game] if move != NO_MOVE]
        by_square = {name: words[name][boards[name][game, : len(steps)].T].tolist() for name in labellings}
        changes = []
        if flip:
            move, square, then_legal = flip
            other_side = words[labellings[0]][3 - boards[labellings[0]][game, move, square]]
            then_valid = list(compress(names, then_legal))
            changes.append(Change(after=move + 1, variable=names[square], to=other_side, next=then_valid))
        sequence = LabelledSequence(
            steps=steps,
            states={name: dict(zip(names, labels, strict=True)) for name, labels in by_square.items()},
            next=[list(compress(names, squares)) for squares in legal[game, : len(steps)].tolist()],
            changes=changes,
        )
        lines.append(Line(game + 1, sequence, *place_of_game(sequence.text)))
    frame = as_rows("Random games of Othello", lines).frame.drop("history", "references")
    return Rows(frame, roles={"steps": "random legal moves"})
