"""How many tokens a training pass can keep the activations of."""

import torch

from trimtab.backends.exact.limits import weight_bytes_on
from trimtab.model.layout import Layout

_SHARE = 0.5
"""The share of a device's memory, after the weights, that a pass's activations may take."""
_ON_THE_CPU = 4 * 2**30
_ENOUGH_TOKENS = 8192
"""A larger pass is no faster, and has more padding."""
_BYTES_FOR_A_LOGIT = 12
"""A logit, its log-probability and its gradient, each in float32."""
_BYTES_FOR_A_SCORE = 8
"""Eager attention keeps each score in float32, and again in the model's precision."""


def _bytes_for_activations(layout: Layout) -> int:
    """It follows from the device's total memory and never from what happens to be free, so that runs repeat."""
    device = layout.device_of(0)
    if device.type == "cpu":
        return _ON_THE_CPU
    is_cuda = device.type == "cuda"
    total = torch.cuda.get_device_properties(device).total_memory if is_cuda else torch.mps.recommended_max_memory()
    return int(_SHARE * max(0, total - weight_bytes_on(device, layout.model)))


def bytes_per_token(layout: Layout) -> int:
    """An upper estimate of what a pass with a LoRA on every matrix keeps for its backward pass."""
    config = layout.config
    neurons = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    if layout.family.experts_axis:
        expert_neurons = getattr(config, "moe_intermediate_size", None) or neurons
        per_expert = expert_neurons + config.hidden_size
        neurons = max(neurons, per_expert * (getattr(config, "num_experts_per_tok", 1) + 1))
    item_size = layout.model.get_input_embeddings().weight.element_size()
    in_a_block = item_size * (16 * config.hidden_size + 5 * neurons)
    if config._attn_implementation == "eager":
        in_a_block += _BYTES_FOR_A_SCORE * config.num_attention_heads * _ENOUGH_TOKENS // 2
    return layout.depth * in_a_block + _BYTES_FOR_A_LOGIT * config.vocab_size


def tokens_that_fit(layout: Layout) -> int:
    return max(1, min(_ENOUGH_TOKENS, _bytes_for_activations(layout) // bytes_per_token(layout)))
