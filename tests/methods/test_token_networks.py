"""The probes that are networks are trained on the score that a monitor later computes."""

import numpy as np
import pytest
import torch

from trimtab.methods.monitors import AlarmRule, token_networks
from trimtab.methods.monitors.fitting import fit_heads
from trimtab.methods.monitors.poolings import MULTIMAX, NETWORK_COLUMNS

WINDOW = 3


def rule_of(pooling):
    return AlarmRule(0, pooling, WINDOW, "all", False)


@pytest.mark.parametrize("pooling", list(NETWORK_COLUMNS))
def test_training_pools_texts_that_lie_end_to_end_as_a_monitor_pools_each(pooling):
    lengths = [1, 7, 2, 12]
    values = np.random.default_rng(0).normal(size=(sum(lengths), MULTIMAX.stop))
    outputs = torch.tensor(values[:, NETWORK_COLUMNS[pooling]])
    text_of = torch.tensor(np.repeat(range(len(lengths)), lengths))
    trained_on = getattr(token_networks, f"{pooling}_logits")(outputs, text_of, len(lengths), WINDOW)
    assert trained_on.numpy() == pytest.approx(rule_of(pooling).scores(np.split(values, np.cumsum(lengths)[:-1])))


def test_networks_that_are_fitted_on_short_texts_find_a_planted_passage_in_long_ones():
    draw = np.random.default_rng(0)
    labels = np.arange(200) % 2 == 1

    def texts(tokens):
        features = draw.normal(size=(len(labels), tokens, 16)).astype(np.float32)
        start = draw.integers(tokens - WINDOW)
        features[labels, start : start + WINDOW, :8] += 2.5
        return list(features)

    heads = fit_heads("logistic", texts(8), labels, NETWORK_COLUMNS, WINDOW, 0, "cpu").module("cpu")
    values = [heads(torch.tensor(text)).numpy() for text in texts(500)]
    for pooling, finds_it in (("rolling_attention", True), ("multimax", True), ("mean", False)):
        scores = rule_of(pooling).scores(values)
        assert ((scores[labels] > scores[~labels].max()).mean() > 0.9) == finds_it
