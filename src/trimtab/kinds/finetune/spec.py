"""The `finetune` section of a study."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trimtab.core.spec import Spec
from trimtab.data.samples import SampleSource
from trimtab.methods.scorers import AnyScorer, TextScorer
from trimtab.train.spec import Training

Protect = Literal["steer", "ablate"]


Share = Annotated[float, Field(ge=0, le=1)]


class ScreeningTestSpec(Spec):
    """Test screening, by training on mixtures of `finetune.samples`, which have the trait, and of clean samples."""

    shorthand = "clean"

    clean: SampleSource
    """Samples that are like the others, but lack the trait."""
    samples: int = Field(128, ge=4)
    """The samples in each mixture. The train split of each file must have as many."""
    doses: tuple[Share, ...] = Field((0, 0.25, 0.5, 0.75, 1), min_length=3, max_length=21)
    """The shares of a mixture that have the trait. Each is one training run for each seed."""
    seeds: int = Field(2, ge=1, le=10)
    """How many times each dose is drawn and trained on."""
    drop_at: Share = 0.5
    """The dose at which dropping samples is tried. That takes two more training runs for each seed."""
    drop: float = Field(0.5, gt=0, lt=1)
    """The share of that mixture which is dropped."""
    random: int = Field(99, ge=19, le=9999)
    """The random directions that the trait's is compared with."""

    @property
    def dropped(self) -> int:
        return round(self.drop * self.samples)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if len({round(100 * dose) for dose in self.doses}) < len(self.doses):
            raise ValueError("no two `doses` may round to the same percentage")
        if self.drop_at not in self.doses:
            raise ValueError(f"`drop_at` is {self.drop_at:g}, and must be one of the `doses`")
        if not 0 < self.dropped < self.samples:
            raise ValueError("`drop` must drop at least one of the `samples`, and keep at least one")
        return self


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
    screening: ScreeningTestSpec | None = None
    """Also train on several doses of the trait, to test how well screening foretells a fine-tune."""

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.strengths and not self.protect:
            raise ValueError("`strengths` are those of a protection, so they need `protect`")
        if self.protect == "ablate" and max(self.strengths or [1]) > 1:
            raise ValueError("with `protect: ablate`, a strength is the share that is removed, and so is at most 1")
        if not isinstance(self.task, TextScorer | None):
            raise ValueError("`task` must score text: a judge, a classifier, phrases, a regex or a length")
        return self
