"""What a study will show its model, and roughly what it will cost, from the tokenizer and configuration alone."""

import statistics
import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from trimtab.core.example import Example
from trimtab.core.files import Record
from trimtab.durability.estimate import estimate as durability_estimate
from trimtab.graph.estimate import SHORT_PROMPT_TOKENS, Cost, DataSize, ShownExample
from trimtab.graph.study_graph import StudyGraph
from trimtab.model.source import ModelSource
from trimtab.model.spec import Reading
from trimtab.model.tokens import Encoder
from trimtab.stages.activations import sided, tokens_read
from trimtab.study.schema import Study

_EFFICIENCY, _GPU_EFFICIENCY = {"cpu": 0.55}, 0.3
"""The share of the matrix-product rate that a study reaches. On a GPU it is a guess."""
_START_SECONDS, _LIBRARY_BYTES, _REPORT_BYTES = 20, 2.8e9, 2e7
_QUANTISED_BYTES = {"4bit": 0.6, "8bit": 1.1}


@cache
def _operations_per_second(device: Any, dtype: Any) -> float:
    """The best rate of four matrix products."""
    import torch

    side = 1024 if device.type == "cpu" else 4096
    matrix, seconds = torch.ones(side, side, device=device, dtype=dtype), []
    for _ in range(4):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)


def _example(encoder: Encoder, study: Study, sample: Sequence[Example], reading: Reading) -> Record | None:
    """One example as the model sees it, in three parts: before, at and after the tokens that are read."""
    kind, *others = (kind for kind in study.kinds if kind.key in study.sections)
    if kind.example and not others:
        shown = kind.example(getattr(study, kind.key), encoder, sample)
    else:
        tokens, spans = tokens_read(encoder, *sided(sample, reading)[0], reading)
        shown = ShownExample(tokens.ids, [index for span in spans for index in span])
    if shown is None:
        return None
    start, stop = shown.read[0], shown.read[-1] + 1
    parts = {"before": shown.ids[:start], "read": shown.ids[start:stop], "after": shown.ids[stop:]}
    return {name: encoder.decode(tuple(ids), special=True) for name, ids in parts.items()}


def _mean_lengths(encoder: Encoder, sample: Sequence[Example]) -> tuple[float, float]:
    """The mean tokens of a prompt, without those that all prompts share, and of a reply."""
    encoded = [encoder.encode(example.prompt, example.reply) for example in sample]
    shared = min(one.first_difference(encoded[0]) for one in encoded)
    prompt = statistics.fmean(max(1, one.prompt_length - shared) for one in encoded)
    reply = statistics.fmean(len(one.reply) for one in encoded)
    if sample[0].span:  # A text's spans share its pass.
        reply *= len({example.reply for example in sample}) / len(sample)
    return prompt, reply


def preview(
    study: Study,
    graph: StudyGraph,
    source: ModelSource,
    sample: Sequence[Example],
    counts: Mapping[str, int],
    reading: Reading,
) -> Record:
    """`sample` holds some of the examples, if the study has any yet, and `counts` says how many there are."""
    from trimtab.model.loading import choose_device, choose_dtype, empty_model, load_config
    from trimtab.model.tokenizer_loading import load_encoder

    encoder, config = load_encoder(source), load_config(source).get_text_config()
    written = study.written_contrast
    if sample:
        prompt, reply = _mean_lengths(encoder, sample)
    else:
        prompt, reply = SHORT_PROMPT_TOKENS, written.reply_tokens if written else 0
    neurons = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    size = DataSize(study, counts, prompt, reply, config.num_hidden_layers, neurons)
    costs = [kind.estimate(getattr(study, kind.key) or kind.spec(), size) for kind in graph.sections]
    if durability := study.evaluate.durability:
        asks = bool(durability.ask or study.lorra or (study.steer and study.steer.ask))
        costs.append(durability_estimate(durability, size, asks))
    if written:
        costs.append(Cost(tokens=written.replies * (prompt + written.reply_tokens)))

    tokens = sum(cost.tokens for cost in costs)
    cached_examples = sum(counts[split] for split in {split for cost in costs for split in cost.cached_splits})
    vectors = cached_examples * study.read.tokens * (size.depth + 1) + sum(cost.other_vectors for cost in costs)
    device = choose_device(source.spec)
    dtype = choose_dtype(source.spec, device)
    parameters = empty_model(source).num_parameters()
    rate = _operations_per_second(device, dtype) * _EFFICIENCY.get(device.type, _GPU_EFFICIENCY)
    bytes_per_parameter = _QUANTISED_BYTES.get(source.spec.quantise or "", dtype.itemsize)
    return {
        "example": _example(encoder, study, sample, reading) if sample else None,
        "estimate": {
            "device": str(device),
            "parameters": parameters,
            "tokens": round(tokens),
            "seconds": round(_START_SECONDS + 2 * parameters * tokens / rate),
            "memory_bytes": round(1.2 * parameters * bytes_per_parameter + _LIBRARY_BYTES),
            "disk_bytes": round(4 * vectors * config.hidden_size + _REPORT_BYTES),
        },
    }
