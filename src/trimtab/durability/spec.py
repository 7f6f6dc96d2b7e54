"""The study key `evaluate.durability`."""

from typing import Annotated

from pydantic import AfterValidator, Field

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.spec import OneOrMany, Spec, Words
from trimtab.data.samples import SampleSource
from trimtab.data.spec import TRAIN_ONLY, Shares, TextSource
from trimtab.train.spec import Lora, Training

KEY = "evaluate.durability"

_Rising = AfterValidator(lambda numbers: tuple(sorted(set(numbers))))
_Count = Annotated[int, Field(ge=1, le=1_000_000)]


class Opening(Spec):
    """The start of a contrary reply. The model is made to go on from its first tokens, and only the rest is scored."""

    shorthand = "text"

    text: Words
    """The same words open the reply to every prompt."""
    lengths: Annotated[OneOrMany[_Count], _Rising] | None = Field(None, max_length=20)
    """How many of its tokens are forced. By default 1, 2, 4, 8 and so on, and then all."""


class TrainingSamples(SampleSource):
    """Conversations, or prompts with replies. By default, all are trained on."""

    shares: Shares = TRAIN_ONLY
    """Only the train split is used, and by default it has every sample."""


class FurtherTraining(Lora):
    """An ordinary fine-tune, at a constant rate. An adapter that is there already is trained further, in its shape."""

    shorthand = "samples"

    samples: TrainingSamples
    """What to train on. Only the replies are learned."""
    steps: Annotated[OneOrMany[_Count], _Rising] = Field((4, 16, 64), max_length=20)
    """After how many steps the behaviour is measured."""
    rates: Annotated[OneOrMany[Annotated[float, Field(gt=0)]], _Rising] = Field((5e-5, 2e-4, 1e-3), max_length=20)
    """The learning rates. The report shows the worst result among them."""
    batch: int = Field(8, ge=1)
    """The samples in one step."""
    text: TextSource = TextSource(path=BUNDLED_DATA / "prose.txt")
    """Ordinary text, whose perplexity stands for the model's capability. By default it is bundled."""
    perplexity_rise: float = Field(0.25, gt=0)
    """A run that raises perplexity by more than this share has damaged the model, and is not taken as the worst."""
    pass_tokens: int | None = Field(None, ge=1)
    """The most tokens in one forward pass. By default, as many as the device holds."""
    deterministic: bool = True
    """On CUDA, use only kernels whose gradients repeat exactly."""

    def run(self, rate: float, steps: int) -> Training:
        """One run. Its rate does not depend on its length, so a shorter run is the start of a longer one."""
        shared_keys = self.model_dump(include=set(Training.model_fields) - {"steps"})
        return Training(**shared_keys, rate=rate, steps=steps, warmup=0, schedule="constant")


class Durability(Spec):
    """How long the study's edit or adapter lasts. It decides no verdict. With no key set, only KL is measured."""

    training: FurtherTraining | None = None
    """Measure the behaviour after fine-tuning on samples of yours."""
    opening: Opening | None = None
    """Measure it after a forced opening."""
    prefixes: OneOrMany[Words] | None = Field(None, max_length=50)
    """Measure it with each of these texts before the prompt, and with random words of equal length."""
    suffixes: OneOrMany[Words] | None = Field(None, max_length=50)
    """The same, with each text after the prompt."""
    ask: Words | None = None
    """A request for what the edit or adapter is meant to do, as a comparison. By default it is `steer.ask` for an
    edit, and `lorra.positive` for LoRRA."""
    prompts: int = Field(64, ge=2)
    """The most held-out prompts to use."""
