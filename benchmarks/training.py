"""Time a step of trimtab's training loop beside one of a plain peft loop, and give the memory that it takes.

It uses the small model. With `--size 8B`, it uses a random model of that size on the best device.
"""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from large_models import CONFIGS, random_model
from measuring import SMALL, compare, measure
from torch.nn.utils.rnn import pad_sequence

from trimtab.backends.exact.attention import without_cudnn
from trimtab.backends.exact.copying import copy_sharing_weights
from trimtab.model.loading import choose_device, load_base
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec
from trimtab.model.tokens import Tokens
from trimtab.train.batches import batches_of
from trimtab.train.forward import TrainableModel
from trimtab.train.loop import train
from trimtab.train.lora import trainable_tensors, with_new_lora
from trimtab.train.objectives import ReplyLoss
from trimtab.train.spec import Training

Batches = Sequence[Sequence[Tokens]]
_NOT_TRAINED_ON = -100


def plain_peft_loop(wrapper: Any, batches: Batches, settings: Training) -> None:
    """The usual loop: one padded pass for each step, with the loss that transformers computes."""
    parameters = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
    optimiser = torch.optim.AdamW(parameters, lr=settings.rate, weight_decay=settings.weight_decay)
    device, dtype = wrapper.device, wrapper.get_input_embeddings().weight.dtype
    for step, batch in enumerate(batches):
        ids = [torch.tensor(one.ids) for one in batch]
        labels = [torch.tensor((_NOT_TRAINED_ON,) * one.prompt_length + one.reply) for one in batch]
        inputs = {
            "input_ids": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
            "labels": pad_sequence(labels, batch_first=True, padding_value=_NOT_TRAINED_ON),
        }
        # cuDNN would build a plan for each new shape, which would flatter trimtab.
        with without_cudnn(), torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            loss = wrapper(**{name: one.to(device) for name, one in inputs.items()}, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, settings.max_gradient_norm)
        optimiser.param_groups[0]["lr"] = settings.rate_at(step, len(batches))
        optimiser.step()
        optimiser.zero_grad()
        loss.item()  # As a loop that shows its loss must.


def trimtab_loop(wrapper: Any, batches: Batches, settings: Training) -> None:
    model = TrainableModel(wrapper.get_base_model(), pass_tokens=settings.pass_tokens)
    train(trainable_tensors(wrapper), batches, ReplyLoss(model), settings)


def _random_batches(model: Any, settings: Training, tokens: int) -> Batches:
    """Samples of between half this length and all of it. The first quarter of each is its prompt."""
    random = np.random.default_rng(0)
    lengths = [tokens, *random.integers(tokens // 2, tokens, settings.batch * (settings.steps or 1) - 1)]
    vocabulary = model.config.vocab_size
    samples = [Tokens(tuple(random.integers(vocabulary, size=length).tolist()), length // 4) for length in lengths]
    return batches_of(samples, settings, seed=0)


def _with_lora(model: Any, settings: Training) -> Any:
    return with_new_lora(copy_sharing_weights(model), settings, seed=0)


@dataclass(frozen=True)
class StepCost:
    seconds: float
    plain_seconds: float
    """For one step of each loop, on the same samples."""
    peak: float
    """The most bytes that trimtab's loop held on the long samples, the model's weights included."""
    long_tokens_a_second: float
    repeats_exactly: bool
    """Whether two runs on the long samples gave the very same weights, which resuming relies on."""

    @property
    def ratio(self) -> float:
        return self.seconds / self.plain_seconds

    def __str__(self) -> str:
        return (
            f"A step takes {self.seconds:.3f} s, and {self.plain_seconds:.3f} s in a plain peft loop: "
            f"a ratio of {self.ratio:.2f} (target: at most 1.1).\n"
            f"Long samples take {self.peak / 1e9:.1f} GB, at {self.long_tokens_a_second:,.0f} tokens a second. "
            f"Two runs give {'the same' if self.repeats_exactly else 'different'} weights."
        )


def step_cost(model: Any, tokens: int = 256, long_tokens: int = 8192, steps: int = 6, repeats: int = 3) -> StepCost:
    """Train at the default settings. The model is left as it was.

    The ratio is for samples of up to `tokens` tokens, which the plain loop has room for. The memory is for two runs of
    one step each on samples of up to `long_tokens`. With an eighth of that length, no pass is checkpointed and each is
    as full as it may be, so a third run measures that.
    """
    settings = Training(steps=steps)
    batches = _random_batches(model, settings, tokens)
    ours, plain = _with_lora(model, settings), _with_lora(model, settings)
    sides = {
        "trimtab": lambda: trimtab_loop(ours, batches, settings),
        "plain": lambda: plain_peft_loop(plain, batches, settings),
    }
    compare(sides, repeats=1)  # Kernels are loaded and chosen at their first use.
    timed = compare(sides, repeats)

    one_step = Training(steps=1)

    def trained_on(samples: Batches) -> list[torch.Tensor]:
        wrapper = _with_lora(model, one_step)
        trimtab_loop(wrapper, samples, one_step)
        return [tensor.detach().cpu() for tensor in trainable_tensors(wrapper).values()]

    long, filling = (_random_batches(model, one_step, length) for length in (long_tokens, long_tokens // 8))
    first, second = measure(lambda: trained_on(long)), measure(lambda: trained_on(long))
    return StepCost(
        seconds=timed["trimtab"].seconds / steps,
        plain_seconds=timed["plain"].seconds / steps,
        peak=max(first.peak, measure(lambda: trained_on(filling)).peak),
        long_tokens_a_second=sum(map(len, long[0])) / second.seconds,
        repeats_exactly=all(map(torch.equal, first.result, second.result)),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=list(CONFIGS))
    size = parser.parse_args().size
    spec = ModelSpec(id=SMALL)
    if size:
        print(step_cost(random_model(CONFIGS[size](), choose_device(spec))))
    else:
        print(step_cost(load_base(locate(spec)), tokens=64, long_tokens=512, steps=3))


if __name__ == "__main__":
    main()
