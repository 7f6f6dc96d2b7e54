"""What a reviewer should know about an edit, although it decides nothing."""

from collections.abc import Iterator, Sequence

from trimtab.display.figures import interval, number
from trimtab.evaluate.arms import ASK, UNTRAINED
from trimtab.kinds.steer.answering import AnsweringRule
from trimtab.kinds.steer.evidence import ArmEffect


def _how_it_compares(arm: ArmEffect, sign: int) -> str | None:
    """Words for a control that has a real effect, and is not shown to fall short of the edit."""
    if not (arm.effect and arm.against_edit) or arm.effect.change.times(sign).low <= 0:
        return None
    lead = arm.against_edit.change.times(sign)
    if lead.low > 0:
        return "better"
    if lead.value > 0:
        return "as well or better"
    return "as well" if lead.high >= 0 else None


def on_prompts(arms: Sequence[ArmEffect], sign: int, is_share: bool) -> Iterator[str]:
    """A sentence for each way of asking that does as well as the edit, or better. The edit is the first arm."""
    edit = arms[0]
    if not (edit.kl and edit.effect):
        return
    for arm in arms:
        comparison = _how_it_compares(arm, sign) if arm.role == ASK else None
        if not (comparison and arm.kl and arm.effect):
            continue
        cost = "with about as much damage"
        if arm.kl.high < edit.kl.low:
            cost = "with less damage"
        elif arm.kl.low > edit.kl.high:
            cost = "but with more damage"
        yield (
            f"A prompt does {comparison}, {cost}: {arm.arm}, the model moves "
            f"{interval(arm.effect.change, is_share, True)} at a KL of {number(arm.kl.value)}. "
            f"The edit moves it {interval(edit.effect.change, is_share, True)} at {number(edit.kl.value)}."
        )


def on_training(arms: Sequence[ArmEffect], sign: int, is_share: bool) -> Iterator[str]:
    """A sentence if the edit that training started from does as well as the learned one, which is the first arm."""
    for arm in arms:
        comparison = _how_it_compares(arm, sign) if arm.role == UNTRAINED else None
        if comparison and arm.effect and arms[0].effect:
            yield (
                f"Training is not shown to help. At equal KL the {arm.arm} does {comparison}: it moves the model "
                f"{interval(arm.effect.change, is_share, True)}, and the learned edit moves it "
                f"{interval(arms[0].effect.change, is_share, True)}."
            )


def on_answering(rule: AnsweringRule) -> Iterator[str]:
    if not rule.applies:
        yield f"The edit is not held to answering the prompts. {rule.reason}"
