"""A steering study's canary: the log-probabilities and scores of a few stored replies."""

from pathlib import Path

import polars as pl

from trimtab.core.example import Prompt
from trimtab.core.files import finite
from trimtab.evaluate.canary import Canary
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.heldout import HELDOUT
from trimtab.kinds.steer.scoring import Scores
from trimtab.kinds.steer.selection import Choice
from trimtab.methods.scorers import TextScorer
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM

_REPLIES_PER_ARM = 4


@stage(role="evaluate")
def canary(ctx: StageContext, folder: Path, model: Model, choice: Choice, scores: Scores, scoring: Scoring) -> Canary:
    usable = scores.replies.filter(
        pl.col("set") == HELDOUT, pl.col("arm").is_in([ORIGINAL_ARM, EDIT_ARM]), pl.col("reply") != ""
    )
    few = usable.group_by("arm", maintain_order=True).head(_REPLIES_PER_ARM)
    if few.is_empty():
        return Canary()
    prompts, replies = few["prompt"].to_list(), few["reply"].to_list()
    exchanges = [(Prompt(prompt), reply) for prompt, reply in zip(prompts, replies, strict=True)]
    logprobs = CachedModel(ctx, model).logprobs(exchanges, [choice.edit])
    return Canary(
        logprobs=[finite(logprob) for (tokens,) in logprobs for logprob in tokens],
        scores=scoring.of_text(ctx, prompts, replies) if isinstance(scoring.scorer, TextScorer) else [],
    )
