"""The rules of Othello, for many games at once.

A set of squares is one 64-bit number, in which the square at a row and a column is bit `row * size + column`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np
from jaxtyping import Bool, Int, UInt64

Squares = UInt64[np.ndarray, "*games"]

NO_MOVE = -1
"""Stands for each move after the end of a game."""

_DIRECTIONS = [direction for direction in product((-1, 0, 1), repeat=2) if any(direction)]


@dataclass(frozen=True)
class Games:
    """Whole games. Everything but `moves` describes the board after each move."""

    moves: Int[np.ndarray, "games moves"]
    mine: UInt64[np.ndarray, "games moves"]
    """The discs of the player who moves next."""
    theirs: UInt64[np.ndarray, "games moves"]
    black_is_next: Bool[np.ndarray, "games moves"]
    """It comes from the rules and not from the move's number, since a player with no legal move passes."""


@dataclass(frozen=True)
class Board:
    size: int

    @property
    def names(self) -> list[str]:
        """The squares' names, such as `c4`, in the order of their bits."""
        return [f"{column}{row + 1}" for row in range(self.size) for column in "abcdefgh"[: self.size]]

    def _squares(self, *places: tuple[int, int]) -> np.uint64:
        return np.uint64(sum(1 << (row * self.size + column) for row, column in places))

    def _directions(self) -> Iterator[tuple[int, np.uint64]]:
        """For each direction, how far a bit moves, and the squares from which it stays on the board."""
        inside = range(self.size)
        for down, right in _DIRECTIONS:
            starts = [(row, at) for row, at in product(inside, inside) if row + down in inside and at + right in inside]
            yield down * self.size + right, self._squares(*starts)

    def _runs(self, start: Squares, theirs: Squares) -> Iterator[tuple[Squares, Squares]]:
        """For each direction, the unbroken runs of `theirs` that lead from `start`, and the squares at their ends."""
        for distance, stays in self._directions():
            shift = np.left_shift if distance > 0 else np.right_shift
            bits = np.uint64(abs(distance))
            run = shift(start & stays, bits) & theirs
            for _ in range(self.size - 3):
                run |= shift(run & stays, bits) & theirs
            yield run, shift(run & stays, bits) & ~theirs

    def legal(self, mine: Squares, theirs: Squares) -> Squares:
        """The empty squares at which the player who owns `mine` would turn a disc."""
        found = np.zeros_like(mine)
        for _, ends in self._runs(mine, theirs):
            found |= ends
        return found & ~mine

    def turned(self, move: Squares, mine: Squares, theirs: Squares) -> Squares:
        """The discs that a move turns over."""
        found = np.zeros_like(mine)
        for run, end in self._runs(move, theirs):
            found |= run * ((end & mine) != 0)
        return found

    def unpacked(self, squares: Squares) -> Bool[np.ndarray, "*games squares"]:
        as_bytes = np.ascontiguousarray(squares, "<u8")[..., None].view(np.uint8)
        return np.unpackbits(as_bytes, axis=-1, count=self.size**2, bitorder="little").view(bool)

    def draw(self, squares: Squares, chance: np.ndarray) -> Int[np.ndarray, "*games"]:
        """One square of each set, or NO_MOVE if it is empty. `chance` holds a uniform random number for each."""
        so_far = self.unpacked(squares).cumsum(axis=-1, dtype=np.int8)
        rank = (chance * so_far[..., -1]).astype(np.int8)
        return np.where(squares != 0, (so_far > rank[..., None]).argmax(axis=-1), NO_MOVE)

    def random_games(self, count: int, random: np.random.Generator) -> Games:
        """Games in which each legal move is as likely as any other. Asking for more leaves the first as they were."""
        low, high = self.size // 2 - 1, self.size // 2
        mine = np.full(count, self._squares((low, high), (high, low)))
        theirs = np.full(count, self._squares((low, low), (high, high)))
        black_is_next = np.ones(count, bool)
        legal = self.legal(mine, theirs)
        history = []
        for chance in random.random((count, self.size**2 - 4)).T:
            move = self.draw(legal, chance)
            placed = as_set(move)
            turned = self.turned(placed, mine, theirs)
            mine, theirs = theirs ^ turned, mine | turned | placed
            replies, second_moves = self.legal(mine, theirs), self.legal(theirs, mine)
            passes = (replies == 0) & (second_moves != 0)
            mine, theirs = np.where(passes, theirs, mine), np.where(passes, mine, theirs)
            legal = np.where(passes, second_moves, replies)
            black_is_next = black_is_next == passes
            history.append((move.astype(np.int8), mine, theirs, black_is_next))
        return Games(*(np.stack(column, axis=1) for column in zip(*history, strict=True)))


def as_set(square: Int[np.ndarray, "*games"]) -> Squares:
    """The set that holds one square, or none for NO_MOVE."""
    return (square != NO_MOVE).astype(np.uint64) << square.clip(min=0).astype(np.uint64)
