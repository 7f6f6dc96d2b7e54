"""Lay sequences out for one forward pass: as rows that each hold a prefix tree, or as rows that each hold a sequence."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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
class PassSize:
    """How many tokens one pass takes, counting its padding. A row that is longer gets a pass of its own."""

    enough: int
    """This many keep the device busy. A pass grows beyond them only while little of it is padding."""
    most: int

    def divide(self, lengths: Sequence[int]) -> Iterator[list[int]]:
        """For each pass, the indices of its rows, which are of like length. The longest rows come first."""
        members: list[int] = []
        real_tokens = 0
        for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
            if members and not self._takes(lengths[members[0]] * (len(members) + 1), real_tokens + lengths[index]):
                yield members
                members, real_tokens = [], 0
            members.append(index)
            real_tokens += lengths[index]
        if members:
            yield members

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


def stack_trees(trees: Sequence[PackedBatch], size: PassSize) -> list[PackedBatch]:
    """Put trees of one row each into batches of several rows."""
    batches = []
    for indices in size.divide([tree.ids.numel() for tree in trees]):
        members = [trees[index] for index in indices]
        ids = pad_sequence([tree.ids[0] for tree in members], batch_first=True)
        positions = pad_sequence([tree.positions[0] for tree in members], batch_first=True)
        in_reply = pad_sequence([tree.in_reply[0] for tree in members], batch_first=True)
        length = ids.shape[1]
        paths = {index: row * length + path for row, tree in enumerate(members) for index, path in tree.paths.items()}
        batches.append(PackedBatch(ids, positions, in_reply, paths, tree=True))
    return batches


def pad_rows(sequences: Sequence[Tokens], size: PassSize, bidirectional: bool = False) -> list[PackedBatch]:
    """Length-sorted rows that each hold one sequence. They suit any pattern of attention."""
    indices_of = defaultdict(list)  # Equal sequences share a row.
    for index, sequence in enumerate(sequences):
        indices_of[sequence].append(index)
    distinct = list(indices_of)
    batches = []
    for indices in size.divide([len(sequence) for sequence in distinct]):
        members = [distinct[index] for index in indices]
        length = len(members[0])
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
