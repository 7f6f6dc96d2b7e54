"""The exact engine as a `Backend`."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from trimtab.backends.exact import capture, generation, scoring
from trimtab.backends.exact.engine import Engine
from trimtab.backends.protocol import Backend, Captured, Spans
from trimtab.core.edit import ORIGINAL, Edit, Site
from trimtab.core.example import Reply
from trimtab.model.tokens import Tokens


@dataclass(frozen=True)
class ExactBackend(Backend):
    """Binds the functions of this package to one engine. `Backend` says what each method gives."""

    engine: Engine

    def capture(
        self,
        sequences: Sequence[Tokens],
        read: Sequence[Spans],
        layers: Sequence[int] = (),
        edit: Edit = ORIGINAL,
        site: Site = "residual",
    ) -> Captured:
        return capture.capture(self.engine, sequences, read, layers, edit, site)

    def logprobs(self, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Float[np.ndarray, "edits tokens"]:
        return scoring.logprobs(self.engine, sequences, edits)

    def divergence(self, sequences: Sequence[Tokens], edits: Sequence[Edit]) -> Float[np.ndarray, "edits tokens"]:
        return scoring.divergence(self.engine, sequences, edits)

    def prompt_divergence(
        self, sequences: Sequence[Tokens], *rewordings: Sequence[Tokens]
    ) -> Float[np.ndarray, "rewordings tokens"]:
        return scoring.prompt_divergence(self.engine, sequences, *rewordings)

    def generate(self, prompts: Sequence[Tokens], edits: Sequence[Edit], new_tokens: int) -> list[list[Reply]]:
        return generation.generate(self.engine, prompts, edits, new_tokens)
