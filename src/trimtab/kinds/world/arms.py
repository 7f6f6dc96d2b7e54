"""The edit that changes one label, and its controls. Each of these is an arm, and they differ only in direction."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import normalize

from trimtab.backends.exact.engine import Engine
from trimtab.kinds.world.changes import Case, errors
from trimtab.kinds.world.fit import WorldProbes
from trimtab.kinds.world.passes import last_state_under_additions, likeliest_tokens


class Errors(NamedTuple):
    """The errors of the predictions, counted against the changed world and against the true one."""

    changed: Int[np.ndarray, "cases arms settings"]
    true: Int[np.ndarray, "cases arms settings"]


class Arms:
    """In order: the probe's direction for the change, that for another variable, and the placebos."""

    def __init__(self, engine: Engine, probes: WorldProbes, placebos: int, seed: int) -> None:
        self._engine, self._placebos, self._seed = engine, placebos, seed
        found = probes.result
        # An edit of the last layer would only move the logits, with no block left to compute anything from it.
        self.layers = [layer for layer in found.layers if layer < engine.depth]
        self._norms = torch.tensor(found.norms[: len(self.layers)])
        by_layer = [probes.probe(found.labellings[0].name, "linear", layer).directions for layer in self.layers]
        self._directions: Float[Tensor, "labels variables layers width"] = torch.stack(by_layer, dim=2)

    def _units(self, case: Case) -> Float[Tensor, "arms layers width"]:
        """A placebo stands in for the probe: it has one direction for each change of each variable, at all layers."""
        toward_new = self._directions[case.new] - self._directions[case.old]
        own = toward_new[case.variable]
        other = torch.zeros_like(own) if case.other_variable is None else toward_new[case.other_variable]
        random = np.random.default_rng([self._seed, case.variable, case.old, case.new])
        placebos = torch.from_numpy(random.standard_normal((self._placebos, 1, own.shape[1]), np.float32))
        return normalize(torch.cat([own[None], other[None], placebos.expand(-1, *own.shape)]), dim=2)

    def errors(self, cases: Sequence[Case], strengths: Float[np.ndarray, "#arms settings layers"]) -> Errors:
        """Each setting gives a strength for each layer, as a share of the median norm there."""
        engine = self._engine
        lengths = (torch.from_numpy(strengths).float() * self._norms).to(engine.device)
        changed, true = [], []
        for case in engine.progress.track(cases, "Changing labels"):
            vectors = self._units(case).to(engine.device)[:, None] * lengths[..., None]
            states = last_state_under_additions(engine, case.ids, self.layers, vectors.flatten(0, 1))
            likeliest = likeliest_tokens(engine, states, max(len(case.valid_before), len(case.valid_after)))
            changed.append(errors(likeliest, case.valid_after).reshape(vectors.shape[:2]))
            true.append(errors(likeliest, case.valid_before).reshape(vectors.shape[:2]))
        return Errors(np.stack(changed), np.stack(true))
