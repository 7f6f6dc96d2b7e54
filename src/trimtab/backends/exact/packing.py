"""Lay sequences out for one forward pass: as a prefix tree in a single row, or as padded rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from trimtab.model.tokens import Tokens


@dataclass(frozen=True)
class PackedBatch:
    """Some sequences, laid out for one forward pass."""

    ids: Int[Tensor, "rows length"]
    positions: Int[Tensor, "rows length"]
    in_reply: Bool[Tensor, "rows length"]
    paths: dict[int, Int[Tensor, " tokens"]]
    """For each sequence's index, where its tokens lie in the flattened rows."""
    tree: bool
    """True for a prefix tree in one row, and False for rows that are padded on the right."""
    real: Bool[Tensor, "rows length"] | None = None
    """The tokens that are not padding, for a model whose tokens also see those after them."""

    def last_tokens(self) -> Int[Tensor, " sequences"]:
        """Where each sequence's last token lies in the flattened rows, in the order of `paths`."""
        return torch.stack([path[-1] for path in self.paths.values()])

    def mask(self, dtype: torch.dtype) -> Tensor | None:
        """The attention mask. In a tree each token sees only its ancestors. Padded causal rows need no mask."""
        if not self.tree:
            return self.real
        length = self.ids.shape[1]
        # Additive, because eager attention silently adds a boolean mask as zeros and ones.
        hidden = torch.finfo(dtype).min
        mask = torch.full((length, length), hidden, dtype=dtype)
        for path in self.paths.values():
            mask[path[:, None], path] = 0
        # A parent lies before its child, so whatever on a shared path lies after a token is its descendant.
        comes_later = torch.ones_like(mask, dtype=torch.bool).triu(1)
        return mask.masked_fill_(comes_later, hidden)[None, None]


def _in_reply(sequence: Tokens) -> list[bool]:
    """Which tokens are in the scope `reply`."""
    start = sequence.prompt_length - 1 if sequence.scope_start is None else sequence.scope_start
    return [position >= start for position in range(len(sequence))]


class _Tree:
    """A prefix tree. `nodes` gives the index of each (parent, token, position, in_reply)."""

    def __init__(self) -> None:
        # A token is shared only where it is in the same scope for both sequences, or an edit would differ there.
        self.nodes: dict[tuple[int, int, int, bool], int] = {}
        self.paths: dict[int, Tensor] = {}

    def add(self, index: int, sequence: Tokens) -> None:
        path = []
        parent = -1
        for position, (token, in_reply) in enumerate(zip(sequence.ids, _in_reply(sequence), strict=True)):
            parent = self.nodes.setdefault((parent, token, position, in_reply), len(self.nodes))
            path.append(parent)
        self.paths[index] = torch.tensor(path)

    def packed(self) -> PackedBatch:
        _, ids, positions, in_reply = (torch.tensor([column]) for column in zip(*self.nodes, strict=True))
        return PackedBatch(ids, positions, in_reply, self.paths, tree=True)


def pack_trees(sequences: Sequence[Tokens], row_tokens: int) -> list[PackedBatch]:
    """Prefix trees that each hold one sequence and at most `row_tokens` more tokens.

    Rows are cut because attention is quadratic. The allowance starts after the first sequence, so that a long prompt
    still shares a row with its other replies.
    """
    trees: list[_Tree] = []
    limit = 0
    previous = None
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].ids):
        sequence = sequences[index]
        shared_tokens = 0 if previous is None else sequence.first_difference(previous)
        if not trees or len(trees[-1].nodes) + len(sequence) - shared_tokens > limit:
            trees.append(_Tree())
            limit = len(sequence) + row_tokens
        trees[-1].add(index, sequence)
        previous = sequence
    return [tree.packed() for tree in trees]


def pad_rows(sequences: Sequence[Tokens], batch_tokens: int, bidirectional: bool = False) -> list[PackedBatch]:
    """Length-sorted rows, padded on the right, for attention patterns that a tree's mask would override."""
    indices_of = defaultdict(list)  # Equal sequences share a row.
    for index, sequence in enumerate(sequences):
        indices_of[sequence].append(index)
    waiting = sorted(indices_of, key=len, reverse=True)
    batches = []
    while waiting:
        length = len(waiting[0])
        rows = max(1, batch_tokens // length)
        members, waiting = waiting[:rows], waiting[rows:]
        ids = torch.zeros(len(members), length, dtype=torch.long)
        in_reply = torch.zeros_like(ids, dtype=torch.bool)
        paths: dict[int, Tensor] = {}
        for row, sequence in enumerate(members):
            ids[row, : len(sequence)] = torch.tensor(sequence.ids)
            in_reply[row, : len(sequence)] = torch.tensor(_in_reply(sequence))
            paths |= dict.fromkeys(indices_of[sequence], row * length + torch.arange(len(sequence)))
        positions = torch.arange(length).expand_as(ids)
        lengths = torch.tensor([len(sequence) for sequence in members])
        real = positions < lengths[:, None] if bidirectional else None
        batches.append(PackedBatch(ids, positions, in_reply, paths, tree=False, real=real))
    return batches
