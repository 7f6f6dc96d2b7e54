"""The score of a claim, and what it is computed from."""

import json

import numpy as np
import pytest

from trimtab.kinds.agent.fitting_texts import hold_any
from trimtab.kinds.agent.scoring import claim_score, real_beat_random
from trimtab.kinds.agent.triples import triples_in

GROUPS = [str(index) for index in range(400)]


def test_the_score_is_the_correlation_of_what_length_leaves_unexplained():
    generator = np.random.default_rng(0)
    tokens = generator.integers(2, 90, len(GROUPS))
    fits = generator.random(len(GROUPS)) < tokens / 100
    peaks = fits + np.log(tokens) + generator.standard_normal(len(GROUPS))
    residuals = [one - np.polyval(np.polyfit(np.log(tokens), one, 1), np.log(tokens)) for one in (fits * 1.0, peaks)]
    assert claim_score(fits, peaks, tokens, GROUPS).value == pytest.approx(np.corrcoef(residuals)[0, 1])


def test_common_words_do_not_explain_a_unit_that_only_peaks_higher_in_longer_texts():
    generator = np.random.default_rng(0)
    tokens = np.exp(generator.uniform(0, 5, len(GROUPS))).astype(int)
    fits = np.array([(generator.random(count) < 0.05).any() for count in tokens])
    peaks = np.array([generator.standard_normal(count).max() for count in tokens])
    score = claim_score(fits, peaks, tokens, GROUPS)
    assert np.corrcoef(fits, peaks)[0, 1] > 0.4
    assert score.low < 0 < score.high


@pytest.mark.parametrize("constant", ["fits", "peaks"])
def test_a_claim_that_every_text_fits_or_a_unit_that_never_moves_scores_zero(constant):
    varied = np.arange(len(GROUPS)) % 2
    columns = {"fits": varied, "peaks": varied, "tokens": np.full(len(GROUPS), 7)} | {constant: np.ones(len(GROUPS))}
    assert vars(claim_score(**columns, groups=GROUPS)) == {"value": 0, "low": 0, "high": 0}


def test_one_lucky_neuron_among_many_does_not_beat_the_random_directions():
    random = np.linspace(0, 0.5, 19)
    assert real_beat_random([0.6], random) == 0.05
    assert real_beat_random([0.5], random) == 0.1
    assert real_beat_random([0.6, *np.linspace(0, 0.5, 19)], random) > 0.3
    assert real_beat_random([0] * 5, [0] * 19) == 1


def test_words_match_whole_and_are_never_patterns():
    texts = ["The  River’s bank", "a driver", "why?", "a.*b", "ab"]
    assert hold_any(["river's BANK", "river", "?", "a.*b"], texts) == [True, False, True, True, False]


def test_only_fresh_and_well_formed_triples_are_used():
    good = {"target": "I crave a beer.", "topic": "Beer is brewed.", "stance": "I crave a lemonade."}
    tried = good | {"target": "A Tried  text"}
    answer = json.dumps([3, {"target": "Alone."}, tried, good, good | {"topic": "Again."}])
    assert [dict(triple) for triple in triples_in(answer, 10, {"a tried text"})] == [good]
    assert triples_in(answer[:-5], 10, set()) == []
