"""Lay sequences out for one forward pass, in rows that each hold either a prefix tree or one sequence."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from trimtab.model.tokens import Tokens

_PADDING_SHARE = 1 / 16
"""The share of a pass that may be padding, once the pass is large enough to keep the device busy."""


@dataclass(frozen=True)
class PackedBatch:
    """Some sequences, laid out for one forward pass."""

    ids: Int[Tensor, "rows length"]
    positions: Int[Tensor, "rows length"]
    in_reply: Bool[Tensor, "rows length"]
    paths: dict[int, Int[Tensor, " tokens"]]
    """For each sequence's index, where its tokens lie in the flattened rows."""
    tree: bool
    """True if each row is a prefix tree, and False if it is one sequence. Either is padded on the right."""
    real: Bool[Tensor, "rows length"] | None = None
    """The tokens that are not padding, for a model whose tokens also see those after them."""

    def last_tokens(self) -> Int[Tensor, " sequences"]:
        """Where each sequence's last token lies in the flattened rows, in the order of `paths`."""
        return torch.stack([path[-1] for path in self.paths.values()])

    def mask(self, dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """The attention mask. In a tree each token sees only its ancestors. Padded causal rows need no mask."""
        if not self.tree:
            return None if self.real is None else self.real.to(device)
        rows, length = self.ids.shape
        tokens = torch.cat(list(self.paths.values()))
        path_lengths = torch.tensor([len(path) for path in self.paths.values()])
        path_of_token = torch.repeat_interleave(path_lengths)
        is_on_path = torch.zeros(len(self.paths), length, dtype=torch.bool)
        is_on_path[path_of_token, tokens % length] = True
        # Every path through a token has the same ancestors of it, so any one will do.
        path_through = torch.zeros(rows * length, dtype=torch.long).scatter_reduce_(0, tokens, path_of_token, "amax")

        # Only these two small tables go to the device, and the square mask is made there.
        sees = is_on_path.to(device)[path_through.to(device)].view(rows, length, length)
        sees.tril_()  # A parent lies before its child.
        sees.diagonal(dim1=1, dim2=2).fill_(True)  # Padding that saw nothing could come out as NaN.
        # Additive, because eager attention silently adds a boolean mask as zeros and ones.
        mask = torch.full(sees.shape, torch.finfo(dtype).min, dtype=dtype, device=device)
        return mask.masked_fill_(sees, 0)[:, None]


@dataclass(frozen=True)
class Row:
    """The tokens of one row, before any padding."""

    ids: Sequence[int]
    positions: Sequence[int]
    in_reply: Sequence[bool]
    paths: dict[int, Sequence[int]]
    """For each sequence's index, where its tokens lie in this row."""

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class PassSize:
    """How many tokens one pass takes, counting its padding. A row that is longer gets a pass of its own."""

    enough: int
    """This many keep the device busy. A pass grows beyond them only while little of it is padding."""
    most: int

    def divide(self, rows: Sequence[Row]) -> Iterator[list[Row]]:
        """The rows of each pass, which are of like length. The longest rows come first."""
        members: list[Row] = []
        real_tokens = 0
        for row in sorted(rows, key=len, reverse=True):
            if members and not self._takes(len(members[0]) * (len(members) + 1), real_tokens + len(row)):
                yield members
                members, real_tokens = [], 0
            members.append(row)
            real_tokens += len(row)
        if members:
            yield members

    def tokens_to_run(self, rows: Sequence[Row]) -> int:
        """The tokens in all passes over these rows, counting the padding."""
        return sum(len(members[0]) * len(members) for members in self.divide(rows))

    def _takes(self, tokens: int, real_tokens: int) -> bool:
        has_little_padding = tokens - real_tokens <= _PADDING_SHARE * tokens
        return tokens <= self.most and (tokens <= self.enough or has_little_padding)


def _in_reply(sequence: Tokens) -> list[bool]:
    """Which tokens are in the scope `reply`."""
    start = sequence.prompt_length - 1 if sequence.scope_start is None else sequence.scope_start
    return [position >= start for position in range(len(sequence))]


class _Tree:
    """A prefix tree. `nodes` gives the index of each (parent, token, position, in_reply)."""

    def __init__(self) -> None:
        # A token is shared only where it is in the same scope for both sequences, or an edit would differ there.
        self.nodes: dict[tuple[int, int, int, bool], int] = {}
        self.paths: dict[int, Sequence[int]] = {}

    def add(self, index: int, sequence: Tokens) -> None:
        path = []
        parent = -1
        for position, (token, in_reply) in enumerate(zip(sequence.ids, _in_reply(sequence), strict=True)):
            parent = self.nodes.setdefault((parent, token, position, in_reply), len(self.nodes))
            path.append(parent)
        self.paths[index] = path

    def row(self) -> Row:
        _, ids, positions, in_reply = zip(*self.nodes, strict=True)
        return Row(ids, positions, in_reply, self.paths)


def tree_rows(sequences: Mapping[int, Tokens], row_tokens: int) -> list[Row]:
    """Prefix trees that each hold one sequence and at most `row_tokens` more tokens. The sequences are by index.

    Rows are cut because attention is quadratic. The allowance starts after the first sequence, so that a long prompt
    still shares a row with its other replies.
    """
    trees: list[_Tree] = []
    limit = 0
    previous = None
    for index in sorted(sequences, key=lambda index: sequences[index].ids):
        sequence = sequences[index]
        shared_tokens = 0 if previous is None else sequence.first_difference(previous)
        if not trees or len(trees[-1].nodes) + len(sequence) - shared_tokens > limit:
            trees.append(_Tree())
            limit = len(sequence) + row_tokens
        trees[-1].add(index, sequence)
        previous = sequence
    return [tree.row() for tree in trees]


def plain_rows(sequences: Mapping[int, Tokens]) -> list[Row]:
    """A row for each distinct sequence, which suits any pattern of attention. The sequences are by index."""
    indices_of = defaultdict(list)
    for index, sequence in sequences.items():
        indices_of[sequence].append(index)
    rows = []
    for sequence, indices in indices_of.items():
        whole = range(len(sequence))
        rows.append(Row(sequence.ids, whole, _in_reply(sequence), dict.fromkeys(indices, whole)))
    return rows


def stacked(rows: Sequence[Row], *, tree: bool, bidirectional: bool = False) -> PackedBatch:
    """One batch of these rows, which are padded on the right."""
    length = max(map(len, rows))
    ids = np.zeros((len(rows), length), np.int64)
    # transformers takes positions that start again for further sequences in a row, and makes a mask to part them.
    positions = np.zeros_like(ids) if tree else np.tile(np.arange(length), (len(rows), 1))
    in_reply = np.zeros_like(ids, bool)
    real = np.zeros_like(ids, bool)
    paths = {}
    for number, row in enumerate(rows):
        ids[number, : len(row)] = row.ids
        positions[number, : len(row)] = row.positions
        in_reply[number, : len(row)] = row.in_reply
        real[number, : len(row)] = True
        for index, path in row.paths.items():
            paths[index] = torch.from_numpy(number * length + np.array(path, np.int64))
    return PackedBatch(
        ids=torch.from_numpy(ids),
        positions=torch.from_numpy(positions),
        in_reply=torch.from_numpy(in_reply),
        paths=paths,
        tree=tree,
        real=torch.from_numpy(real) if bidirectional else None,
    )
