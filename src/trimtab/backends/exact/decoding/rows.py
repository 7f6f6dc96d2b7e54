"""The replies that a batch is writing, held as tensors that a step of decoding changes in place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from trimtab.backends.exact.decoding.sampling import GREEDY, Settings, draws, settings_of
from trimtab.model.spec import Sampling
from trimtab.model.tokens import Tokens


class Request(NamedTuple):
    """One reply to write."""

    sequence: Tokens
    """The prompt, and any part of the reply that is written already."""
    edit: int
    """The index of the edit among the decoder's."""
    reply_tokens: int
    """The most tokens that the whole reply may have."""
    sampling: Sampling | None = None
    """By default, each token is the likeliest."""


class TokenReader(NamedTuple):
    """Reads a few values from the residual stream at each token, in the pass that the decoder makes anyway."""

    layer: int
    heads: Callable[[Float[Tensor, "*tokens width"]], Float[Tensor, "*tokens values"]]
    """It is given float32 activations. It is part of the step, so it may not read a tensor's value on the host."""


@dataclass(frozen=True)
class Rows:
    """The state of each row of a batch."""

    edits: Int[Tensor, " rows"]
    tokens: Int[Tensor, " rows"]
    """The token that the model reads next."""
    positions: Int[Tensor, " rows"]
    """That token's position. It stays the same once the row has finished."""
    replies: Int[Tensor, "rows columns"]
    """The tokens written so far. There is a spare column, since a finished row goes on writing just past its reply."""
    lengths: Int[Tensor, " rows"]
    limits: Int[Tensor, " rows"]
    """The length at which the reply is cut off."""
    finished: Bool[Tensor, " rows"]
    draws: Float[Tensor, "rows columns"]
    """The uniform number by which each token is sampled."""
    sampling: Settings
    readings: Float[Tensor, "rows recent values"]
    """What a TokenReader gave at the last few tokens. That of a reply's token n is in column n modulo their number."""

    @classmethod
    def idle(cls, count: int, reply_tokens: int, device: torch.device, readings: tuple[int, int] = (1, 0)) -> Self:
        """Rows that count as finished, with room for replies of `reply_tokens` tokens."""

        def zeros(*columns: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(count, *columns, dtype=dtype, device=device)

        return cls(
            edits=zeros(),
            tokens=zeros(),
            positions=zeros(),
            replies=zeros(reply_tokens + 1),
            lengths=zeros(),
            limits=zeros(),
            finished=~zeros(dtype=torch.bool),
            draws=zeros(reply_tokens + 1, dtype=torch.float32),
            sampling=settings_of([GREEDY] * count).to(device),
            readings=zeros(*readings, dtype=torch.float32),
        )

    def __getitem__(self, rows: slice) -> Self:
        """Some neighbouring rows, which share their memory with these."""
        return type(self)(*(tensor[rows] for tensor in vars(self).values()))

    def start(self, requests: Sequence[Request]) -> None:
        """Give each row a request, whose last token the model has just read."""
        columns = self.replies.shape[1]
        written = [request.sequence.reply for request in requests]
        self.edits.copy_(torch.tensor([request.edit for request in requests]))
        self.positions.copy_(torch.tensor([len(request.sequence) - 1 for request in requests]))
        self.lengths.copy_(torch.tensor([len(reply) for reply in written]))
        self.limits.copy_(torch.tensor([request.reply_tokens for request in requests]))
        self.finished.fill_(False)
        for row, reply in enumerate(written):
            if reply:
                self.replies[row, : len(reply)] = torch.tensor(reply)
        samplings = [request.sampling or GREEDY for request in requests]
        self.sampling.copy_(settings_of(samplings))
        if any(request.sampling for request in requests):
            prompts = [request.sequence.answered(()) for request in requests]
            self.draws.copy_(draws(prompts, samplings, columns))

    def record(self, values: Float[Tensor, "rows values"]) -> None:
        """Keep what was read at the token that each row has just been run on, which is the last of its reply."""
        columns = (self.lengths - 1) % self.readings.shape[1]
        self.readings[torch.arange(len(columns), device=columns.device), columns] = values

    def append(self, tokens: Int[Tensor, " rows"], stop_tokens: Int[Tensor, " stops"]) -> None:
        """Add a token to the reply of each row that has not finished."""
        self.tokens.copy_(tokens)
        self.replies.scatter_(1, self.lengths[:, None], tokens[:, None])
        self.lengths.add_(~self.finished)
        stopped = (tokens[:, None] == stop_tokens).any(1)
        self.finished.logical_or_(stopped | (self.lengths >= self.limits))
        self.positions.add_(~self.finished)

    def move(self, sources: Int[Tensor, " moved"], targets: Int[Tensor, " moved"]) -> None:
        """Copy some rows' state over others'."""
        for tensor in vars(self).values():
            tensor[targets] = tensor[sources]

    def make_idle(self) -> None:
        """A captured step also runs on idle rows, so their positions must lie within any number of keys."""
        self.finished.fill_(True)
        self.positions.zero_()
