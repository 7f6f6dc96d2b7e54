"""What a study will show its model, and roughly what it will cost, from the tokenizer and configuration alone."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.core.example import Example
from trimtab.evaluate.probe_dataset import to_predict
from trimtab.model.source import ModelSource
from trimtab.model.spec import Reading
from trimtab.model.tokens import Encoder
from trimtab.stages.activations import sided, tokens_read
from trimtab.stages.architecture import empty_model
from trimtab.stages.plan import layers_for
from trimtab.stages.stage_context import Facts
from trimtab.study.schema import Study

_EFFICIENCY = {"cpu": 0.55}
"""The share of the matrix-product rate that a study reaches. On a GPU it is a guess."""
_START_SECONDS, _LIBRARY_BYTES, _NEUTRAL_TOKENS = 20, 2.8e9, 18


@dataclass(frozen=True)
class _Size:
    examples: Mapping[str, int]
    """By split, and `ordinary` for a monitor's."""
    prompt: float
    """Tokens that a prompt does not share with the others."""
    reply: float
    depth: int
    neurons: int


def _steering(study: Study, size: _Size) -> float:
    steer, sizes = study.steering, study.steering.sizes
    select, heldout = (
        min(size.examples["select"], sizes.select_prompts),
        min(size.examples["heldout"], sizes.heldout_prompts),
    )
    directions, arms = (
        len(layers_for(steer, size.depth)) * study.read.tokens,
        steer.placebos + steer.kl_matched_placebos,
    )
    in_full = {"guided": 4 * steer.finalists, "joint": steer.trials}.get(
        steer.search_name, directions * len(steer.strengths or range(5))
    )
    raced = (arms + 2) * heldout + steer.placebos * steer.finalists * sizes.race_prompts
    replies = 2 * bool(steer.ask) * heldout + (2 * steer.finalists + 1) * select + 20 * sizes.race_prompts
    kls = (in_full + 9) * sizes.kl_prompts + (directions / 2 + arms + 19) * sizes.race_prompts
    generated = size.prompt / 2 + sizes.reply_tokens
    each_raced = generated if steer.behaviour or study.persona or not size.reply else size.prompt / 2 + size.reply
    return (
        raced * each_raced
        + replies * generated
        + 0.6 * kls * (_NEUTRAL_TOKENS + sizes.kl_tokens)
        + in_full * select * size.prompt
    )


def _tokens(study: Study, size: _Size) -> Iterator[float]:
    """Through the whole depth of the model, for each section."""
    each, rows = size.prompt + size.reply, sum(size.examples[split] for split in ("train", "select", "heldout"))
    if persona := study.persona:
        yield 2 * len(persona.instructions or range(3)) * persona.count * (size.prompt + persona.reply_tokens)
    if study.steer:
        yield size.examples["train"] * each + _steering(study, size)
    if study.probed or study.features:
        yield 2 * rows * each
    if erase := study.erase:
        yield each / 2 * (erase.random * erase.examples + erase.scrub * size.depth * min(512, size.examples["train"]))
    if lens := study.lens:
        yield lens.train_tokens + size.depth * (128 * lens.steps + lens.test_tokens)
    if monitor := study.monitor:
        ordinary = min(size.examples["ordinary"], 2 * monitor.examples) * (
            _NEUTRAL_TOKENS + 40 * bool(size.reply or monitor.turns in ("all", "assistant"))
        )
        yield 0.5 * (rows * each + ordinary) + monitor.buried * sum(
            length * (1 + length / 4000) for length in monitor.lengths
        )
    if neurons := study.neurons:
        surveyed = 2 * neurons.survey.neurons * len(neurons.survey.blocks or range(6)) if neurons.survey else 0
        units = len(neurons.blocks or [0]) * (size.neurons + neurons.random) + surveyed
        yield units * len(neurons.strengths) * neurons.prompts * (neurons.tokens + size.prompt / 2)
    if study.neuron_set:
        yield (60 + 3 * study.neuron_set.random) * study.neuron_set.examples * size.prompt
    if injection := study.injection:
        yield rows * (len(injection.layers or range(4)) * len(injection.strengths) + 6) * 1.5 * injection.tokens


def _rate(device: Any, dtype: Any) -> float:
    import torch

    matrix, times = torch.ones(side := 1024 if device.type == "cpu" else 4096, side, device=device, dtype=dtype), []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - start)
    return 2 * side**3 / min(times)


def _shown(encoder: Encoder, study: Study, examples: Sequence[Example], reading: Reading) -> Facts:
    if study.sections == ["monitor"] and study.monitor:
        from trimtab.backends.exact.watching import watched

        found = watched(
            encoder,
            examples[0].prompt,
            examples[0].reply,
            study.monitor.turns_for(examples, not examples[0].prompt.chat),
        )
        ids, read = found.ids, found.read or [len(found.ids)]
    elif study.sections == ["lens"]:
        prompt, reply = to_predict(examples[0])
        ids = encoder.encode(prompt, reply).ids
        read = range(min(1, len(ids) - 1), len(ids))
    else:
        tokens, spans = tokens_read(encoder, *sided(examples, reading)[0], reading)
        ids, read = tokens.ids, [index for span in spans for index in span]
    parts = (ids[: read[0]], ids[read[0] : read[-1] + 1], ids[read[-1] + 1 :])
    return dict(zip(("before", "read", "after"), (encoder.decode(part, special=True) for part in parts), strict=True))


def preview(
    study: Study, source: ModelSource, sample: Sequence[Example], counts: Mapping[str, int], reading: Reading
) -> Facts:
    """`sample` holds some of the examples, and `counts` says how many there are."""
    from trimtab.model.loading import choose_device, choose_dtype, load_config
    from trimtab.model.tokenizer_loading import load_encoder

    encoder, config, device = load_encoder(source), load_config(source), choose_device(source.spec)
    parameters, dtype, text = (
        empty_model(source).num_parameters(),
        choose_dtype(source.spec, device),
        config.get_text_config(),
    )
    encoded = [encoder.encode(example.prompt, example.reply) for example in sample]
    shared = min((one.first_difference(encoded[0]) for one in encoded), default=0)
    prompt = statistics.fmean([max(1, one.prompt_length - shared) for one in encoded] or [_NEUTRAL_TOKENS])
    reply = statistics.fmean(
        [len(one.reply) for one in encoded] or [study.persona.reply_tokens if study.persona else 0]
    )
    if sample and sample[0].span:  # A text's spans share its pass.
        reply *= len({example.reply for example in sample}) / len(sample)
    size = _Size(
        counts, prompt, reply, text.num_hidden_layers, getattr(text, "intermediate_size", None) or 4 * text.hidden_size
    )
    tokens = sum(_tokens(study, size))
    splits = ("train", "select", "heldout") if study.probed or study.features else ("train",) * bool(study.steer)
    cached = sum(counts[split] for split in splits) * study.read.tokens * (size.depth + 1)
    cached += 3 * study.monitor.train_tokens if study.monitor else 0
    each = {"4bit": 0.6, "8bit": 1.1}.get(source.spec.quantise or "", dtype.itemsize)
    return {
        "example": _shown(encoder, study, sample, reading) if sample and not study.injection else None,
        "estimate": {
            "device": str(device),
            "parameters": parameters,
            "tokens": round(tokens),
            "seconds": round(
                _START_SECONDS + 2 * parameters * tokens / _rate(device, dtype) / _EFFICIENCY.get(device.type, 0.3)
            ),
            "memory_bytes": round(1.2 * parameters * each + _LIBRARY_BYTES),
            "disk_bytes": round(4 * cached * text.hidden_size + 2e7),
        },
    }
