"""What every backend does: capture activations, score replies and generate text, each under any edits."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

from trimtab.core.edit import ORIGINAL, Edit, Site
from trimtab.core.example import Reply
from trimtab.model.tokens import Tokens

Spans = list[range]
"""The positions to read in one sequence. Each is a range of tokens, whose activations are averaged."""


@dataclass(frozen=True)
class Captured:
    """The activations of some sequences."""

    pooled: Float[np.ndarray, "layers examples positions width"]
    norms: Float[np.ndarray, "layers examples"]
    """Each example's median norm over its tokens."""


class Backend(Protocol):
    """A way to run one model.

    In float32, each result must equal what plain transformers gives for one sequence at a time, whatever shares a
    batch. A backend may patch only its own copy of a model. Scores have one column for each reply token, with the
    sequences' replies laid end to end.
    """

    def capture(
        self,
        sequences: Sequence[Tokens],
        read: Sequence[Spans],
        layers: Sequence[int] = (),
        edit: Edit = ORIGINAL,
        site: Site = "residual",
    ) -> Captured:
        """The activations at each sequence's spans, at every layer unless `layers` names some."""

    def logprobs(self, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Float[np.ndarray, "edits tokens"]:
        """The log-probability of each reply token under each edit."""

    def divergence(self, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Float[np.ndarray, "edits tokens"]:
        """KL(original ‖ edited) of the distribution that predicts each reply token."""

    def prompt_divergence(
        self, sequences: Sequence[Tokens], *rewordings: Sequence[Tokens]
    ) -> Float[np.ndarray, "rewordings tokens"]:
        """The same KL when the prompts are changed instead of the model. All lists hold the same replies."""

    def generate(self, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> list[list[Reply]]:
        """For each edit, its reply to each prompt."""
