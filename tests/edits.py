"""Sequences and edits of every kind, for tiny models."""

import numpy as np
import tiny
import torch

from trimtab.core.edit import ORIGINAL, Direction, Edit, Step
from trimtab.methods.operations import Operation
from trimtab.model.tokens import Tokens

# Prompts of 3, 7 and 12 tokens; two replies to one prompt; a duplicate; and a prompt that is the start of another,
# where the same token is in different scopes.
SEQUENCES = [
    Tokens((1, 10, 11, 30, 31, 32), 3),
    Tokens((1, 10, 11, 30, 40), 3),
    Tokens((1, 10, 11, 30, 31, 32, 16, 33, 34, 2), 7),
    Tokens((1, 10, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 35, 36, 37), 12),
    Tokens((1, 10, 11, 30, 40), 3),
    Tokens((9, 8, 7, 6), 1),
]
PROMPTS = [sequence.answered(()) for sequence in SEQUENCES]


def unit(seed):
    vector = np.random.default_rng(seed).standard_normal(tiny.WIDTH)
    return (vector / np.linalg.norm(vector)).astype(np.float32)


def add(layer, beta, scope="all", seed=0):
    return Edit((Step.along(unit(seed), layer, beta=beta, scope=scope),))


def ablate(alpha, seed=0, scope="all"):
    return Operation("ablate", scope, -1, tiny.DEPTH).edit(Direction(1, "-1", unit(seed), 1), alpha)


OBLIQUE = Step(1, np.stack([unit(1), unit(2)]), np.stack([unit(3), unit(4)]), unit(5), 0.7, np.float32([1, -2]))
EDITS = [
    add(2, 6),
    ORIGINAL,
    add(0, 1, seed=1),
    add(tiny.DEPTH, 9, seed=2),
    add(1, 5, "reply", seed=3),
    add(1, 5, "prompt", seed=4),
    ablate(1),
    Edit((Step.along([unit(7), unit(8), unit(9)], 1, beta=[3, 4, 5], per_position=True),)),
    Edit((OBLIQUE, Step.along(unit(3), 1, alpha=1, beta=2), Step.along(unit(6), 3, beta=4))),
]


def close(ours, theirs):
    ours, theirs = (np.asarray(one.cpu() if isinstance(one, torch.Tensor) else one) for one in (ours, theirs))
    np.testing.assert_allclose(ours, theirs, atol=2e-4, rtol=1e-4)
