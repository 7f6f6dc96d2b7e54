"""The `finetune` section of a study."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trimtab.core.spec import Spec
from trimtab.data.samples import SampleSource
from trimtab.methods.scorers import AnyScorer, TextScorer
from trimtab.train.spec import Training

Protect = Literal["steer", "ablate"]


class Finetune(Spec):
    """Train a LoRA adapter on samples. The trait to watch or keep out is the behaviour of the `steer` section."""

    shorthand = "samples"

    samples: SampleSource
    """What to train on. Only the replies are learned."""
    protect: Protect | None = None
    """What is done to the trait's direction during training: `steer` adds it, and `ablate` removes it. With neither,
    the fine-tune is a plain one."""
    strengths: tuple[Annotated[float, Field(gt=0)], ...] | None = Field(None, min_length=1, max_length=20)
    """The strengths to try, in the unit of `steer.strengths`. Each is one training run. By default, `steer` tries 1, 2
    and 4 times the strength of the study's edit, and `ablate` removes all of the direction."""
    training: Training = Training()
    task: AnyScorer | None = None
    """A scorer of the replies to held-out samples' prompts, which is higher where the task is done. By default, the
    words that a reply shares with the sample's own."""
    task_kept: float = Field(0.5, gt=0, lt=1)
    """The least share of the plain fine-tune's gain that the protected one must keep, in loss and by `task`."""
    test_samples: int = Field(128, ge=2)
    """The most select samples, and the most held-out samples, to measure on."""
    reply_tokens: int = Field(48, ge=1)
    """The length of the replies to those samples' prompts."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.strengths and not self.protect:
            raise ValueError("`strengths` are those of a protection, so they need `protect`")
        if self.protect == "ablate" and max(self.strengths or [1]) > 1:
            raise ValueError("with `protect: ablate`, a strength is the share that is removed, and so is at most 1")
        if not isinstance(self.task, TextScorer | None):
            raise ValueError("`task` must score text: a judge, a classifier, phrases, a regex or a length")
        return self
