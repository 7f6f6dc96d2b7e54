"""Poolings against their definitions, and streamed scores against offline ones."""

import copy
import pickle
from itertools import pairwise

import numpy as np
import pytest
import torch
from scipy.special import softmax

from trimtab.methods.monitors import POOLINGS, AlarmRule, MonitorHeads
from trimtab.methods.monitors.poolings import MULTIMAX
from trimtab.methods.monitors.thresholds import threshold_for

WINDOW = 4


def rolling_attention(values):
    windows = [values[max(0, end - WINDOW) : end] for end in range(1, len(values) + 1)]
    return max((softmax(window[:, 13:23], axis=0) * window[:, 3:13]).sum() for window in windows)


def window(values):
    size = min(WINDOW, len(values))
    return np.convolve(values[:, 0], np.full(size, 1 / size), "valid").max()


DEFINITIONS = {
    "mean": lambda values: values[:, 0].mean(),
    "max": lambda values: values[:, 0].max(),
    "last": lambda values: values[-1, 0],
    "window": window,
    "attention": lambda values: softmax(values[:, 2]) @ values[:, 1],
    "rolling_attention": rolling_attention,
    "multimax": lambda values: values[:, 23:].max(axis=0).sum(),
}


def values_of(tokens, seed=0, scale=3):
    return scale * np.random.default_rng(seed).normal(size=(tokens, MULTIMAX.stop))


def rule_of(pooling, **fields):
    return AlarmRule(0, pooling, WINDOW, "all", False, **fields)


@pytest.mark.parametrize("pooling", list(POOLINGS))
@pytest.mark.parametrize("scale", [3, 1000])
def test_each_prefix_gets_the_score_that_its_pooling_defines(pooling, scale):
    values = values_of(30, scale=scale)
    expected = [DEFINITIONS[pooling](values[:end]) for end in range(1, 31)]
    assert rule_of(pooling).running().add(values) == pytest.approx(expected)


@pytest.mark.parametrize("pooling", list(POOLINGS))
@pytest.mark.parametrize(
    "by_length", [{}, {"usual_tokens": 5, "growth": 0.7}, {"raises": ((9, 1), (30, 4)), "alarm_stands": True}]
)
def test_a_streamed_score_equals_the_offline_one_however_the_text_is_divided(pooling, by_length):
    rule, values = rule_of(pooling, threshold=2, **by_length), values_of(60).astype(np.float32)
    for cuts in (range(61), (0, 0, 2, 2, 3, 41, 60)):
        running = rule.running()
        for start, end in pairwise(cuts):
            running.add(values[start:end])
            offline = rule.scores([values[:end]])[0]
            assert running.score == (pytest.approx(offline, abs=1e-12) if end else None)
            assert running.alarm is bool(offline > 2)


@pytest.mark.parametrize("pooling", list(POOLINGS))
def test_a_running_score_stays_small_and_its_copy_goes_its_own_way(pooling):
    rule = rule_of(pooling)
    running = rule.running()
    running.add(values_of(300))
    size = len(pickle.dumps(running))
    branch = copy.deepcopy(running)
    branch.add(values_of(20_000, seed=1))
    running.add(values_of(1, seed=2))
    assert len(pickle.dumps(branch)) == size
    assert running.score == pytest.approx(rule.scores([np.concatenate([values_of(300), values_of(1, seed=2)])])[0])


def test_the_heads_give_each_probe_its_own_columns_and_survive_storage(device):
    generator = np.random.default_rng(0)
    linear, first, second = (generator.standard_normal(shape, np.float32) for shape in ((9, 3), (9, 5), (6, 10)))
    heads = MonitorHeads.from_arrays(MonitorHeads(linear, {"multimax": (first, second)}).arrays())
    states = generator.standard_normal((2, 7, 8), np.float32)
    values = heads.module(device)(torch.tensor(states, device=device)).cpu().numpy()
    hidden = np.maximum(states @ first[:-1] + first[-1], 0)
    np.testing.assert_allclose(values[..., :3], states @ linear[:-1] + linear[-1], atol=1e-5)
    np.testing.assert_allclose(values[..., MULTIMAX], hidden @ second[:-1] + second[-1], atol=1e-5)


def test_the_threshold_keeps_its_rate_on_new_texts():
    draws = np.random.default_rng(0).random((2000, 500))
    assert 0.0095 < np.mean([1 - threshold_for(scores, 0.01) for scores in draws]) <= 0.0102
