"""Open the held-out rows, for the frozen edit and its controls."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trimtab.core.example import Case
from trimtab.data.choices import leads
from trimtab.engine.spec import Margin
from trimtab.stages.bench import Bench, Facts, stage
from trimtab.stages.lab import Lab
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.steering.controls import KL_MATCHED, PLACEBO, Placebos
from trimtab.stages.steering.exams import Examiner, Outputs
from trimtab.stages.steering.selection import Choice
from trimtab.stages.steering.trial import own_replies
from trimtab.stats.scores import EDIT_ARM, ORIGINAL_ARM
from trimtab.study.steering import Sizes

HELDOUT, NEUTRAL = "heldout", "neutral"


def reworded(cases: Sequence[Case], wording: str) -> list[Case]:
    """The cases with each prompt put in the place of `{prompt}` in the wording."""
    prompts = [replace(case.prompt, text=wording.replace("{prompt}", case.prompt.text)) for case in cases]
    return [replace(case, prompt=prompt) for case, prompt in zip(cases, prompts, strict=True)]


@stage(Outputs, version=1)
def heldout_outputs(
    bench: Bench,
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
) -> Facts:
    """Every arm gives what the `final` scorer needs. The original and the edit add text, and the margins `also`."""
    examiner = Examiner(Lab(bench, model), sizes.reply_tokens)
    if choice.chosen is None:
        return examiner.save(folder)
    edit, cases = choice.edit, heldout.cases(sign, sizes.heldout_prompts)
    controls = placebos.edits(PLACEBO) | placebos.edits(KL_MATCHED)
    examiner.compare(HELDOUT, cases, edit, [None, final, *also])
    examiner.examine(HELDOUT, cases, controls, [final])
    if ask:
        examiner.ask(HELDOUT, cases, ask, final)
    if heldout.facts["answers"]:
        examiner.note(HELDOUT, cases, ORIGINAL_ARM, "leads", (leads(case.pairs[0]) for case in cases))
    for number, wording in enumerate(rewordings, 1):
        examiner.compare(f"reworded.{number}", reworded(cases, wording), edit, [final])
    neutral_cases = neutral.cases(1, sizes.kl_prompts)
    own = own_replies(examiner.lab, neutral_cases, sizes.kl_tokens)
    examiner.damage(NEUTRAL, neutral_cases, own, {EDIT_ARM: edit})
    examiner.damage(NEUTRAL, neutral_cases, own, placebos.edits(KL_MATCHED), ask)
    few = sizes.race_prompts  # A plain placebo's KL only places it on a chart.
    examiner.damage(NEUTRAL, neutral_cases[:few], own[:few], placebos.edits(PLACEBO))
    return examiner.save(folder) | {"prompts": len(cases), "prompts_available": len(heldout.cases(sign))}
