"""The games and their labels, against a plain board that is played one square at a time."""

from itertools import product

import pytest

from trimtab.kinds.world.labelled_games import labelled_games
from trimtab.kinds.world.sequences import sequences_in

BOTH = ("mine_or_theirs", "black_or_white")
OTHER = {"black": "white", "white": "black"}


def name_of(square):
    return "abcdefgh"[square[1]] + str(square[0] + 1)


def turned_by(board, square, player):
    turned = []
    for down, right in set(product((-1, 0, 1), repeat=2)) - {(0, 0)}:
        run, at = [], (square[0] + down, square[1] + right)
        while board.get(at) == OTHER[player]:
            run.append(at)
            at = (at[0] + down, at[1] + right)
        turned += run if board.get(at) == player else []
    return turned


def legal(board, player):
    return {name_of(square) for square in board if board[square] == "empty" and turned_by(board, square, player)}


@pytest.mark.parametrize(("size", "games"), [(4, 30), (6, 10), (8, 2)])
def test_every_label_legal_move_and_flip_is_what_a_plain_board_gives(size, games):
    passes = flips = 0
    for game in sequences_in(labelled_games(size, games, 0, BOTH).frame):
        board, half, player = dict.fromkeys(product(range(size), repeat=2), "empty"), size // 2, "black"
        board |= {(half - 1, half - 1): "white", (half, half): "white"}
        board |= {(half - 1, half): "black", (half, half - 1): "black"}
        squares = {name_of(square): square for square in board}
        for index, move in enumerate(game.steps):
            assert move in legal(board, player)
            board |= dict.fromkeys([squares[move], *turned_by(board, squares[move], player)], player)
            must_pass = not legal(board, OTHER[player]) and bool(legal(board, player))
            player, passes = player if must_pass else OTHER[player], passes + must_pass
            sides = {"empty": "empty", player: "mine", OTHER[player]: "theirs"}
            for name, square in squares.items():
                assert game.states["black_or_white"][name][index] == board[square]
                assert game.states["mine_or_theirs"][name][index] == sides[board[square]]
            assert set(game.next[index]) == legal(board, player)
            for change in (one for one in game.changes if one.after == index + 1):
                flipped = OTHER[board[squares[change.variable]]]
                assert change.to == sides[flipped]
                assert set(change.next) == legal(board | {squares[change.variable]: flipped}, player)
                flips += 1
        assert not legal(board, "black") | legal(board, "white")
    assert flips >= 0.9 * games
    assert passes or size == 8


def test_more_games_leave_the_first_ones_and_their_splits_as_they_were():
    few, more = (labelled_games(6, count, 0, BOTH).frame for count in (5, 9))
    assert more.head(5).equals(few)
