"""The assets that evaluate the frozen edit: outputs, scores, the verdict and the canary."""

from dataclasses import dataclass

import polars as pl

from trimtab.core.artifact import Artifact
from trimtab.evaluate.arms import Outputs
from trimtab.evaluate.canary import Canary
from trimtab.graph.asset import Asset, Metadata, fields
from trimtab.graph.call import call
from trimtab.graph.shared import SharedAssets
from trimtab.graph.step_names import SAVING_CANARIES
from trimtab.kinds.steer import preconditions
from trimtab.kinds.steer.canary import canary
from trimtab.kinds.steer.choosing_assets import ChoosingAssets
from trimtab.kinds.steer.criteria import rules_for
from trimtab.kinds.steer.data_assets import NeutralAssets
from trimtab.kinds.steer.heldout import HeldoutOutputs, heldout_outputs
from trimtab.kinds.steer.neighbours import neighbour_damage
from trimtab.kinds.steer.origins import Origins, reply_tokens_of, sizes_of
from trimtab.kinds.steer.plan import layout_of
from trimtab.kinds.steer.scorer_assignment import ScorerAssignment
from trimtab.kinds.steer.scoring import Scores, latest_scores
from trimtab.kinds.steer.settings import SteeringStudy
from trimtab.kinds.steer.side_outputs import side_outputs
from trimtab.kinds.steer.smallest_effect import SmallestEffect, smallest_effect
from trimtab.kinds.steer.still_answering import still_answering
from trimtab.kinds.steer.verdict import SteerVerdict, verdict
from trimtab.stats.scores import EDIT_ARM

_REPLIES_SHOWN, _MEANS_SHOWN = 8, 50


@dataclass(frozen=True, kw_only=True)
class EvaluatingAssets:
    smallest_effect: Asset[SmallestEffect]
    heldout: Asset[HeldoutOutputs]
    scores: Asset[Scores]
    verdict: Asset[Artifact[SteerVerdict]]
    canary: Asset[Artifact[Canary]]
    shown: list[Asset]
    """Further assets about the edit, for the report."""


def _some_replies(outputs: Outputs) -> Metadata:
    edited = outputs.replies.filter(pl.col("arm") == EDIT_ARM).select("set", "prompt", "reply", "flaw")
    return {"replies": outputs.result.replies, "edited_replies": edited.head(_REPLIES_SHOWN).to_dicts()}


def _mean_scores(scores: Scores) -> Metadata:
    edited = scores.table.filter(pl.col("arm") == EDIT_ARM)
    means = edited.group_by("set", "metric", maintain_order=True).agg(mean=pl.col("value").mean())
    return {"dagster/row_count": scores.table.height, "edited_model": means.head(_MEANS_SHOWN).to_dicts()}


def _neighbours(
    study: SteeringStudy, shared: SharedAssets, origins: Origins, neutral: NeutralAssets, choosing: ChoosingAssets
) -> Asset:
    measure = call(
        neighbour_damage,
        model=shared.model,
        choice=choosing.choice,
        placebos=choosing.placebos,
        heldout=shared.heldout,
        neutral=neutral.heldout,
        sets=shared.side_sets,
        sign=study.steering.sign,
        sizes=call(sizes_of, origins.steer),
        kl_limit=rules_for(study.steering, study.evaluate).kl_limit,
    )
    about = "The learned edit's KL on prompts that resemble the study's own, beside the untrained edit's."
    return Asset(
        "neighbour_damage",
        measure,
        about,
        doing="Measuring side effects on similar prompts",
        gpu=True,
        show=fields("sets"),
    )


def evaluating_assets(
    study: SteeringStudy, shared: SharedAssets, origins: Origins, neutral: NeutralAssets, choosing: ChoosingAssets
) -> EvaluatingAssets:
    steer, model, choice = study.steering, shared.model, choosing.choice
    assignment = call(ScorerAssignment, origins.steer, study.evaluate, call(layout_of, shared.select))
    sizes = call(sizes_of, origins.steer)
    final_scoring = call(ScorerAssignment.final_scoring, assignment)

    smallest = Asset(
        "smallest_effect",
        call(smallest_effect, model, origins.train, shared.select, final_scoring, sizes, steer.smallest_effect),
        "The least change in the behaviour that counts. It is fixed before any held-out row is opened.",
        doing="Setting the smallest effect that counts",
        gpu=True,
        show=fields("size", "origin"),
    )
    heldout = Asset(
        "heldout_outputs",
        call(
            heldout_outputs,
            model=model,
            choice=choice,
            placebos=choosing.placebos,
            heldout=shared.heldout,
            neutral=neutral.heldout,
            sign=steer.sign,
            sizes=sizes,
            final=call(ScorerAssignment.final_margin, assignment),
            also=call(ScorerAssignment.heldout_margins, assignment),
            ask=steer.ask,
            rewordings=study.evaluate.rewordings,
            kl_checked=steer.kl_matched_placebos,
            stop_by=call(ScorerAssignment.stop_by, assignment),
        ),
        "Replies and KL on held-out prompts, from the original model, the edit and every control.",
        doing="Writing replies to held-out prompts, with and without the edit",
        gpu=True,
        show=_some_replies,
    )
    heldout.require(preconditions.the_judges_have_room_for_heldout_prompts, model, origins.steer, shared.heldout)
    heldout.require(preconditions.the_replies_fit, model, origins.steer, shared.heldout, shared.side_sets)
    heldout.require(preconditions.the_rewordings_fit, model, assignment, shared.heldout)

    prompt_sets = call(ScorerAssignment.prompt_set_settings, assignment, shared.side_sets)
    side = Asset(
        "side_outputs",
        call(side_outputs, model, choice, shared.side_sets, prompt_sets, call(reply_tokens_of, origins.steer)),
        "The original and the edited model on the side sets.",
        doing="Measuring the edit's side effects",
        gpu=True,
        show=_some_replies,
    )
    side.require(ScorerAssignment.scorers, assignment, shared.side_sets)

    scorings = call(ScorerAssignment.scorings, assignment, shared.side_sets)
    to_score = {
        "heldout": heldout,
        "dose": choosing.dose,
        "side": side,
        "sets": shared.side_sets,
        "scorers": scorings,
        "sign": steer.sign,
        "model": model,
        "placebos": choosing.placebos,
        "split": shared.heldout,
        "sizes": sizes,
        "stop_early": steer.stop_placebos_early,
    }
    scores = Asset(
        "scores",
        call(latest_scores, to_score),
        "One long table of set, example, group, arm, metric and value. Every statistic is read from it.",
        doing="Scoring the replies",
        gpu=True,
        show=_mean_scores,
    )
    answering = Asset(
        "still_answering",
        call(still_answering, model, scores, shared.heldout, steer.sign, choosing.answering, choosing.answer_test),
        "Which of the original and the edited model's held-out replies answer their prompts.",
        doing="Checking that the edited model still answers",
        gpu=True,
        show=fields("rule", "share"),
    )
    judged = Asset(
        "verdict",
        call(verdict, choice, scores, answering, smallest, rules_for(steer, study.evaluate)),
        "Supported, not supported, inconclusive or nothing qualifies, with the reasons.",
        doing="Deciding whether the evidence supports the edit",
        show=fields("verdict", "placebo_p", "gates"),
    )
    few_replies = Asset(
        "canary",
        call(canary, model, choice, scores, final_scoring),
        "A few replies' log-probabilities and scores. Each nightly run measures them again, to notice drift.",
        doing=SAVING_CANARIES,
        gpu=True,
    )
    return EvaluatingAssets(
        smallest_effect=smallest,
        heldout=heldout,
        scores=scores,
        verdict=judged,
        canary=few_replies,
        shown=[_neighbours(study, shared, origins, neutral, choosing)] if steer.learn else [],
    )
