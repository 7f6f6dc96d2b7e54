"""What the verdicts on adapters have in common: their tables, their training curves and a canary."""

from pathlib import Path

import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.core.edit import ORIGINAL, Edit
from trimtab.core.example import Prompt
from trimtab.core.files import finite
from trimtab.core.result import Result
from trimtab.display.spreadsheet import write_csv
from trimtab.evaluate.arms import REPLIES_FILE
from trimtab.evaluate.canary import Canary
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import SCORES_FILE
from trimtab.stats.verdict import Criterion, State
from trimtab.train.fit import Adapter, tuned_model

_PROMPTS_SHOWN, _CANARY_REPLIES, _CURVE_POINTS = 8, 4, 200
_FINDINGS: dict[State, str] = {"passed": "That meets", "unclear": "The interval reaches past", "failed": "That misses"}


class ShownReply(Result):
    text: str
    score: float | None
    flaw: str | None


class ShownPrompt(Result):
    prompt: str
    replies: dict[str, ShownReply]


def shown_replies(replies: pl.DataFrame) -> dict[str, list[ShownPrompt]]:
    """By set, the first prompts with every arm's reply. Rows are in the order of their hashes, so that is fair."""
    shown: dict[str, list[ShownPrompt]] = {}
    for (dataset, _), rows in replies.group_by("set", "example", maintain_order=True):
        prompts = shown.setdefault(dataset, [])
        if len(prompts) < _PROMPTS_SHOWN:
            cells = rows.select("arm", "reply", "score", "flaw").iter_rows()
            by_arm = {arm: ShownReply(text=text, score=score, flaw=flaw) for arm, text, score, flaw in cells}
            prompts.append(ShownPrompt(prompt=rows["prompt"][0], replies=by_arm))
    return shown


def thinned_curve(adapter: Adapter, figure: str = "loss") -> list[tuple[int, float]]:
    """Each step with one figure of the training curve. A long run's steps are averaged in runs."""
    curve = adapter.curve
    run = (pl.col("step") - 1) * min(curve.height, _CURVE_POINTS) // curve.height
    return curve.group_by(run=run, maintain_order=True).agg(pl.max("step"), pl.mean(figure)).drop("run").rows()


def write_evidence(folder: Path, spreadsheet: str, replies: pl.DataFrame, scores: pl.DataFrame) -> None:
    """Keep a verdict's tables, and write its replies once more for people to read."""
    replies.write_parquet(folder / REPLIES_FILE)
    write_csv(folder / spreadsheet, replies.columns, replies.iter_rows())
    scores.write_parquet(folder / SCORES_FILE)


def held_to(name: str, state: State, figures: str, limit: str) -> Criterion:
    """A criterion whose reason gives some figures, and then says how they stand to a limit."""
    return Criterion(name, state, f"{figures} {_FINDINGS[state]} {limit}.")


@stage(role="evaluate", tests=lambda: [])
def adapter_canary(
    ctx: StageContext, folder: Path, model: Model, adapter: Adapter, verdict: Artifact, edit: Edit = ORIGINAL
) -> Canary:
    """The log-probabilities, under the adapter and any edit, of a few replies that the verdict has kept."""
    if REPLIES_FILE not in verdict.files:
        return Canary()
    replies = pl.read_parquet(verdict.folder / REPLIES_FILE, glob=False).filter(pl.col("reply") != "")
    few = replies.group_by("arm", maintain_order=True).head(_CANARY_REPLIES)
    exchanges = [(Prompt(prompt), reply) for prompt, reply in few.select("prompt", "reply").iter_rows()]
    if not exchanges:
        return Canary()
    logprobs = CachedModel(ctx, tuned_model(ctx, model, adapter)).logprobs(exchanges, [edit])
    return Canary(logprobs=[finite(logprob) for (tokens,) in logprobs for logprob in tokens])
