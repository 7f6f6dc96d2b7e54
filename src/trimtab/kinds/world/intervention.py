"""Measure the chosen edit and its controls on held-out changes, and say whether the predictions follow the edit."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from trimtab.display.figures import interval, number
from trimtab.kinds.world.changes import Case
from trimtab.kinds.world.choice import Setting
from trimtab.kinds.world.results import ArmErrors, EditErrors
from trimtab.stats.intervals import mean_interval, placebo_p
from trimtab.stats.verdict import Criterion, above_zero, at_least, beats

if TYPE_CHECKING:
    from trimtab.kinds.world.arms import Arms, Errors

LEAST_SHARE_REMOVED = 0.1
"""The share of the errors that the edit must remove."""

_EDIT, _OTHER_VARIABLE, _FIRST_PLACEBO = range(3)
_OFF, _ON = range(2)


def errors_off_and_on(arms: "Arms", cases: Sequence[Case], settings: Sequence[Setting]) -> "Errors":
    """Each arm's errors with no edit and with its own setting. The two share a pass, and so round alike."""
    chosen = np.stack([setting.by_layer(arms.layers) for setting in settings])
    return arms.errors(cases, np.stack([np.zeros_like(chosen), chosen], axis=1))


def judge_edit(
    errors: "Errors", cases: Sequence[Case], settings: Sequence[Setting]
) -> tuple[EditErrors, list[Criterion]]:
    groups = [case.group for case in cases]

    def of_arm(arm: int, switch: int = _ON) -> ArmErrors:
        changed, true = (mean_interval(counts[:, arm, switch], groups) for counts in errors)
        return ArmErrors(setting=settings[arm] if switch == _ON else None, changed=changed, true=true)

    removed = errors.changed[:, _EDIT, _OFF, None] - errors.changed[:, :, _ON]
    by_placebos = removed[:, _FIRST_PLACEBO:].mean(axis=0)
    has_other_variable = all(case.other_variable is not None for case in cases)
    found = EditErrors(
        changes=len(cases),
        unedited=of_arm(_EDIT, _OFF),
        edited=of_arm(_EDIT),
        other_variable=of_arm(_OTHER_VARIABLE) if has_other_variable else None,
        best_placebo=of_arm(_FIRST_PLACEBO + int(by_placebos.argmax())),
        removed=mean_interval(removed[:, _EDIT], groups),
        placebos=len(by_placebos),
        p=placebo_p(removed[:, _EDIT].mean(), by_placebos.tolist()),
    )

    before = found.unedited.changed.value
    least = LEAST_SHARE_REMOVED * before
    reason = (
        f"A changed world has {number(before)} errors on average, and the edit removes {interval(found.removed)}. "
        f"It must remove {LEAST_SHARE_REMOVED:.0%}."
    )
    criteria = [
        Criterion("Edit", at_least(found.removed, least) if least else "failed", reason),
        beats("Placebos", found.p, found.placebos, "random directions that had the same search"),
    ]
    if has_other_variable:
        lead = mean_interval(removed[:, _EDIT] - removed[:, _OTHER_VARIABLE], groups)
        reason = f"It removes {interval(lead)} more errors than the same change to another variable does."
        criteria.append(Criterion("Another variable", above_zero(lead), reason))
    return found, criteria
