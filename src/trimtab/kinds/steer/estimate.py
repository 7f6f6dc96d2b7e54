"""Roughly how many tokens a steering study puts through its model."""

from typing import cast

from trimtab.graph.estimate import SHORT_PROMPT_TOKENS, Cost, DataSize
from trimtab.kinds.steer.plan import layers_for
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.kinds.steer.spec import FEWEST_REPLY_TOKENS, MOST_REPLY_TOKENS, Steer
from trimtab.methods.scorers import PairScorer

_TOKENS_OF_A_LETTER = 4
_SHARE_BEFORE_STOPPING = 0.5
"""The share of the held-out prompts that a placebo answers, for an edit of middling effect."""
_USUAL_STRENGTHS = 5
_DEPTH_OF_A_KL_PASS = 0.6
"""Blocks before an edit run once for all candidates, so each candidate's pass costs this share of the depth."""


def _candidates_measured_in_full(steer: Steer, directions: int) -> int:
    if steer.search_name == "guided":
        return 4 * steer.finalists
    if steer.search_name == "joint":
        return steer.trials
    return directions * (len(steer.strengths) if steer.strengths else _USUAL_STRENGTHS)


def _training_tokens(steer: Steer, size: DataSize) -> float:
    """A backward pass that trains no weight costs as much as a forward one."""
    if steer.learn is None:
        return 0
    pair = size.prompt_tokens + 2 * steer.learn.tokens
    neutral = SHORT_PROMPT_TOKENS + steer.sizes.kl_tokens
    depth = 1 if steer.ablates else _DEPTH_OF_A_KL_PASS
    return 2 * depth * (steer.placebos + 1) * steer.learn.steps * steer.learn.batch * (pair + neutral)


def estimate(steer: Steer, size: DataSize) -> Cost:
    study = cast(SteeringStudy, size.study)
    sizes = steer.sizes
    select = min(size.examples["select"], sizes.select_prompts)
    heldout = min(size.examples["heldout"], sizes.heldout_prompts)
    directions = len(layers_for(steer, size.depth)) * study.read.tokens
    placebos = steer.placebos
    in_full = _candidates_measured_in_full(steer, directions)

    # The longer side of the data sets the default length, and is taken to be half as long again as the mean reply.
    following_the_data = min(max(1.5 * size.reply_tokens, FEWEST_REPLY_TOKENS), MOST_REPLY_TOKENS)
    tokens_per_generation = size.prompt_tokens / 2 + (sizes.reply_tokens or following_the_data)
    tokens_per_pair = size.prompt_tokens / 2 + size.reply_tokens
    has_letters = not steer.behaviour and 0 < size.reply_tokens <= _TOKENS_OF_A_LETTER
    scores_generated_text = not (has_letters or isinstance(steer.behaviour, PairScorer))
    tokens_per_score = tokens_per_generation if scores_generated_text else tokens_per_pair
    tokens_per_kl = _DEPTH_OF_A_KL_PASS * (SHORT_PROMPT_TOKENS + sizes.kl_tokens)

    share_run = _SHARE_BEFORE_STOPPING if steer.stop_placebos_early and scores_generated_text else 1
    scores = (share_run * placebos + 2) * heldout + steer.placebos * steer.finalists * sizes.race_prompts
    asked_replies = 2 * heldout if steer.ask else 0
    finalist_replies = (2 * steer.finalists + 1) * select
    dose_replies = 20 * sizes.race_prompts
    kls = (in_full + 9) * sizes.kl_prompts + (directions / 2 + placebos + 19) * sizes.race_prompts
    kls += placebos * ((directions / 2 + steer.finalists) * sizes.race_prompts + 1.5 * sizes.kl_prompts)

    tokens = (
        size.examples["train"] * size.example_tokens
        + scores * tokens_per_score
        + (asked_replies + finalist_replies + dose_replies) * tokens_per_generation
        + kls * tokens_per_kl
        + in_full * select * size.prompt_tokens
        + _training_tokens(steer, size)
    )
    return Cost(tokens=tokens, cached_splits=("train",))
