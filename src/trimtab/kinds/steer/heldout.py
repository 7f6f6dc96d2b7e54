"""Run the frozen edit and its controls on the held-out rows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import Field

from trimtab.core.artifact import Tested
from trimtab.core.edit import Edit
from trimtab.core.example import Case
from trimtab.data.choices import leads
from trimtab.evaluate.arms import (
    ASK,
    ASK_ARMS,
    PLACEBO,
    ArmRole,
    ArmRunner,
    Outputs,
    OutputsResult,
    replies_by_arm,
    reply_table,
)
from trimtab.evaluate.scoring import Scoring
from trimtab.kinds.steer.controls import Placebos
from trimtab.kinds.steer.early_stopping import PlaceboRounds
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.spec import Sizes
from trimtab.kinds.steer.trial import original_exchanges
from trimtab.model.spec import Margin
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM

HELDOUT, NEUTRAL = "heldout", "neutral"
"""The names of the two held-out sets in the table of scores."""


class HeldoutResult(OutputsResult):
    prompts: int | None = None
    prompts_available: int | None = None
    roles: dict[str, ArmRole] = Field(default_factory=dict)
    """The role of each arm but the original model, by the arm's name."""


class HeldoutOutputs(Outputs):
    result: HeldoutResult


def reworded(cases: Sequence[Case], wording: str) -> list[Case]:
    """The cases with each prompt put in the place of `{prompt}` in the wording."""
    prompts = [replace(case.prompt, text=wording.replace("{prompt}", case.prompt.text)) for case in cases]
    return [replace(case, prompt=prompt) for case, prompt in zip(cases, prompts, strict=True)]


def _edit_on_its_prompts(choice: Choice, heldout: HeldoutSplit, sign: int, sizes: Sizes) -> list[Tested]:
    """The held-out log gets only the prompts that are used. Neutral prompts are left out, since studies share them."""
    tested = choice.as_tested()
    if tested is None:
        return []
    return [replace(tested, texts=[case.prompt.text for case in heldout.cases(sign, sizes.heldout_prompts)])]


@stage(HeldoutOutputs, role="evaluate", tests=_edit_on_its_prompts)
def heldout_outputs(
    ctx: StageContext,
    folder: Path,
    model: Model,
    choice: Choice,
    placebos: Placebos,
    heldout: HeldoutSplit,
    neutral: HeldoutSplit,
    sign: int,
    sizes: Sizes,
    final: Margin | None,
    also: Sequence[Margin],
    ask: str | None,
    rewordings: Sequence[str],
    kl_checked: int,
    stop_by: Scoring | None,
) -> HeldoutResult:
    """Run every arm on the held-out prompts, and measure its KL on the held-out neutral ones.

    Every arm gives what the `final` scorer needs. The original and the edit also give text, and the margins in `also`.
    The KL of the best `kl_checked` placebos is measured on as many prompts as the edit's.

    `stop_by` is the scorer that chose the edit, if placebos are to stop once it says that they cannot tie the edit. A
    judge has no say here, so that a new judge finds these replies in the cache.
    """
    runner = ArmRunner(CachedModel(ctx, model), sizes.reply_limit)
    if choice.chosen is None:
        return HeldoutResult(**dict(runner.save(folder)))
    edit = choice.edit
    placebo_edits = placebos.edits
    roles: dict[str, ArmRole] = {EDIT_ARM: "edit"}
    roles.update(dict.fromkeys(placebo_edits, PLACEBO))
    rivals: dict[str, Edit] = {}
    for role in placebos.other_roles:
        rivals |= placebos.of_role(role)
        roles.update(dict.fromkeys(placebos.result.arms[role], role))

    cases = heldout.cases(sign, sizes.heldout_prompts)
    runner.compare(HELDOUT, cases, edit, [None, final, *also])
    if stop_by:
        rounds = PlaceboRounds(runner.cached_model, cases, sizes.reply_limit, stop_by.asking_once(), sign)
        written = rounds.run(placebo_edits, replies_by_arm(runner.replies, HELDOUT))
        runner.add_replies(reply_table(HELDOUT, cases, written))
    else:
        runner.run(HELDOUT, cases, placebo_edits, [final])
    runner.run(HELDOUT, cases, rivals, [final])
    if ask:
        runner.ask(HELDOUT, cases, ask, final)
        roles.update(dict.fromkeys(ASK_ARMS, ASK))
    if heldout.result.answers:
        runner.record(HELDOUT, cases, ORIGINAL_ARM, "leads", (leads(case.pairs[0]) for case in cases))
    for number, wording in enumerate(rewordings, 1):
        runner.compare(f"reworded.{number}", reworded(cases, wording), edit, [final])

    neutral_cases = neutral.cases(1, sizes.kl_prompts)
    exchanges = original_exchanges(runner.cached_model, neutral_cases, sizes.kl_tokens)
    runner.measure_kl(NEUTRAL, neutral_cases, exchanges, {EDIT_ARM: edit})
    runner.measure_kl(NEUTRAL, neutral_cases, exchanges, rivals)
    best_first = list(placebo_edits.items())
    runner.measure_kl(NEUTRAL, neutral_cases, exchanges, dict(best_first[:kl_checked]), ask)
    few = sizes.race_prompts  # A placebo's held-out KL decides nothing, so that of the others is only estimated.
    runner.measure_kl(NEUTRAL, neutral_cases[:few], exchanges[:few], dict(best_first[kl_checked:]))

    saved = runner.save(folder)
    return HeldoutResult(**dict(saved), prompts=len(cases), prompts_available=len(heldout.cases(sign)), roles=roles)
