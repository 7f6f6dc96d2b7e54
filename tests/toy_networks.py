"""Small networks and arrays whose right answers are known, for probes of any network."""

from collections import OrderedDict

import numpy as np
import polars as pl
import torch
from sklearn.datasets import make_circles, make_moons
from torch import nn

import trimtab


def heldout_accuracy(result):
    """With two classes, the table of scores has each held-out example's logit under the name of its label."""
    is_right = (pl.col("value") > 0) == (pl.col("metric") == "positive")
    return trimtab.scores(result["study"]).select(is_right.mean()).item()


def moons(count):
    """An MLP that was trained on two moons, with new points and their moons."""
    points, moon = (torch.tensor(part) for part in make_moons(400, noise=0.1, random_state=0))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        hidden = {
            "first": nn.Sequential(nn.Linear(2, 8), nn.Tanh()),
            "second": nn.Sequential(nn.Linear(8, 16), nn.Tanh()),
        }
        network = nn.Sequential(OrderedDict(given=nn.Identity(), **hidden, head=nn.Linear(16, 2)))
    optimiser = torch.optim.Adam(network.parameters(), lr=0.05)
    for _ in range(150):
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(points.float()), moon).backward()
        optimiser.step()
    return network, *make_moons(count, noise=0.1, random_state=1)


def rings(count):
    return make_circles(count, noise=0.05, factor=0.5, random_state=0)


def types(count):
    """Noisy copies of 60 points in 8 dimensions, each with its label and its type. The label is linear in the type."""
    generator = np.random.default_rng(0)
    centres = generator.normal(size=(60, 8))
    drawn = generator.integers(60, size=count)
    return centres[drawn] + 0.05 * generator.normal(size=(count, 8)), centres[drawn, 0] > 0, drawn


def spread_concept(count):
    """Two classes whose means differ along many axes of unlike variance, so that one projection leaves some of it."""
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=count)
    scales = np.geomspace(0.5, 2, 12)
    return generator.normal(size=(count, 12)) * scales + 0.65 * labels[:, None], labels


class Carrier(nn.Module):
    """Its first feature is large, and passes through `hidden` and an RMS norm. No weight reads it."""

    def __init__(self):
        super().__init__()
        self.hidden = nn.Identity()
        self.norm = nn.RMSNorm(8)
        self.register_buffer("weights", torch.tensor([0.0, 3, 0, 0, 0, 0, 0, 0]))

    def forward(self, features):
        return self.norm(self.hidden(features)) @ self.weights


def carried(count):
    """A Carrier, its inputs, the concept in their first feature, and the outputs that it gives for them."""
    generator = np.random.default_rng(0)
    labels = generator.integers(2, size=count)
    features = generator.normal(size=(count, 8)).astype(np.float32)
    features[:, 0] = 0.1 * features[:, 0] + 12 * labels
    network = Carrier()
    return network, features, labels, network(torch.tensor(features)).detach()


class Skipping(nn.Module):
    """Its middle blocks add nothing to the skip connection around them."""

    def __init__(self, trained):
        super().__init__()
        self.first, self.second = trained.first, trained.second
        self.dead = nn.ModuleList(_DeadBlock() for _ in range(2))

    def forward(self, points):
        hidden = self.first(points)
        for block in self.dead:
            hidden = block(hidden)
        return self.second(hidden)


class _DeadBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.branch = nn.ReLU()

    def forward(self, hidden):
        return hidden + self.branch(hidden - 10)
