"""Open the held-out rows, for the frozen edit and its controls."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trimtab.core.example import Case
from trimtab.core.files import Record
from trimtab.data.choices import leads
from trimtab.evaluate.arms import ArmRunner, Outputs
from trimtab.kinds.steer.controls import KL_MATCHED, PLACEBO, Placebos
from trimtab.kinds.steer.selection import Choice
from trimtab.kinds.steer.spec import Sizes
from trimtab.kinds.steer.trial import own_replies
from trimtab.model.spec import Margin
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM

HELDOUT, NEUTRAL = "heldout", "neutral"


def reworded(cases: Sequence[Case], wording: str) -> list[Case]:
    """The cases with each prompt put in the place of `{prompt}` in the wording."""
    prompts = [replace(case.prompt, text=wording.replace("{prompt}", case.prompt.text)) for case in cases]
    return [replace(case, prompt=prompt) for case, prompt in zip(cases, prompts, strict=True)]


# TODO(redesign) @stage(Outputs, version=0)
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
) -> Record:
    """Every arm gives what the `final` scorer needs. The original and the edit add text, and the margins `also`."""
    runner = ArmRunner(CachedModel(ctx, model), sizes.reply_tokens)
    if choice.chosen is None:
        return runner.save(folder)
    edit, cases = choice.edit, heldout.cases(sign, sizes.heldout_prompts)
    controls = placebos.edits(PLACEBO) | placebos.edits(KL_MATCHED)
    runner.compare(HELDOUT, cases, edit, [None, final, *also])
    runner.examine(HELDOUT, cases, controls, [final])
    if ask:
        runner.ask(HELDOUT, cases, ask, final)
    if heldout.facts["answers"]:
        runner.note(HELDOUT, cases, ORIGINAL_ARM, "leads", (leads(case.pairs[0]) for case in cases))
    for number, wording in enumerate(rewordings, 1):
        runner.compare(f"reworded.{number}", reworded(cases, wording), edit, [final])
    neutral_cases = neutral.cases(1, sizes.kl_prompts)
    own = own_replies(runner.cached_model, neutral_cases, sizes.kl_tokens)
    runner.damage(NEUTRAL, neutral_cases, own, {EDIT_ARM: edit})
    runner.damage(NEUTRAL, neutral_cases, own, placebos.edits(KL_MATCHED), ask)
    few = sizes.race_prompts  # A plain placebo's KL only places it on a chart.
    runner.damage(NEUTRAL, neutral_cases[:few], own[:few], placebos.edits(PLACEBO))
    return runner.save(folder) | {"prompts": len(cases), "prompts_available": len(heldout.cases(sign))}
