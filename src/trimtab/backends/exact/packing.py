"""Lay sequences out for one forward pass: as a prefix tree in a single row, or as padded rows."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from trimtab.model.tokens import Tokens


@dataclass(frozen=True)
class Block:
    """Some sequences, ready for the model."""

    ids: Int[Tensor, "rows length"]
    positions: Int[Tensor, "rows length"]
    in_reply: Bool[Tensor, "rows length"]
    paths: dict[int, Int[Tensor, " tokens"]]
    """For each sequence's index, where its tokens lie in the flattened rows."""
    tree: bool
    real: Bool[Tensor, "rows length"] | None = None
    """The tokens that are not padding, for a model whose tokens also see those after them."""

    def mask(self, dtype: torch.dtype) -> Tensor | None:
        """Let each token see its ancestors alone. Rows padded on the right need only the model's own causal mask."""
        if not self.tree:
            return self.real
        length = self.ids.shape[1]
        # Additive, because eager attention silently adds a boolean mask as zeros and ones.
        mask = torch.full((length, length), torch.finfo(dtype).min, dtype=dtype)
        for path in self.paths.values():
            mask[path[:, None], path] = 0
        # A parent lies before its child, so whatever on a shared path lies after a token is its descendant.
        return mask.masked_fill_(torch.ones_like(mask, dtype=torch.bool).triu(1), torch.finfo(dtype).min)[None, None]


def _in_reply(sequence: Tokens) -> list[bool]:
    start = sequence.prompt_length - 1 if sequence.scope_start is None else sequence.scope_start
    return [position >= start for position in range(len(sequence))]


class _Tree:
    def __init__(self) -> None:
        # A token is shared only where it is in the same scope for both sequences, or an edit would differ there.
        self.nodes: dict[tuple[int, int, int, bool], int] = {}
        self.paths: dict[int, Tensor] = {}

    def add(self, index: int, sequence: Tokens) -> None:
        path, parent = [], -1
        for position, (token, in_reply) in enumerate(zip(sequence.ids, _in_reply(sequence), strict=True)):
            parent = self.nodes.setdefault((parent, token, position, in_reply), len(self.nodes))
            path.append(parent)
        self.paths[index] = torch.tensor(path)

    def block(self) -> Block:
        _, ids, positions, in_reply = (torch.tensor([column]) for column in zip(*self.nodes, strict=True))
        return Block(ids, positions, in_reply, self.paths, tree=True)


def pack_trees(sequences: Sequence[Tokens], row_tokens: int) -> list[Block]:
    """Prefix trees that each hold one sequence and at most `row_tokens` more tokens.

    Rows are cut because attention is quadratic. The allowance starts after the first sequence, so that a long prompt
    still shares a row with its other replies.
    """
    trees: list[_Tree] = []
    limit, previous = 0, None
    for index in sorted(range(len(sequences)), key=lambda i: sequences[i].ids):
        sequence = sequences[index]
        if previous is None or len(trees[-1].nodes) + len(sequence) - sequence.first_difference(previous) > limit:
            trees.append(_Tree())
            limit = len(sequence) + row_tokens
        trees[-1].add(index, sequence)
        previous = sequence
    return [tree.block() for tree in trees]


def pad_rows(sequences: Sequence[Tokens], block_tokens: int, bidirectional: bool = False) -> list[Block]:
    """Length-sorted rows, padded on the right, for attention patterns that a tree's mask would override."""
    copies = defaultdict(list)
    for index, sequence in enumerate(sequences):
        copies[sequence].append(index)
    order = sorted(copies, key=lambda sequence: -len(sequence))
    blocks = []
    while order:
        length = len(order[0])
        rows = max(1, block_tokens // length)
        members, order = order[:rows], order[rows:]
        ids = torch.zeros(len(members), length, dtype=torch.long)
        in_reply = torch.zeros_like(ids, dtype=torch.bool)
        paths: dict[int, Tensor] = {}
        for row, sequence in enumerate(members):
            ids[row, : len(sequence)] = torch.tensor(sequence.ids)
            in_reply[row, : len(sequence)] = torch.tensor(_in_reply(sequence))
            paths |= dict.fromkeys(copies[sequence], row * length + torch.arange(len(sequence)))
        real = torch.arange(length) < torch.tensor([[len(sequence)] for sequence in members]) if bidirectional else None
        blocks.append(Block(ids, torch.arange(length).expand_as(ids), in_reply, paths, False, real))
    return blocks
