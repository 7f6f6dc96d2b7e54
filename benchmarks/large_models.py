"""Models that cost what large ones cost, made in seconds and without a download. They are for timing only."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

CONFIGS = {
    "1B": lambda: _llama(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16),
    "4B": lambda: transformers.Qwen3Config(
        hidden_size=2560, intermediate_size=9728, num_hidden_layers=36, num_key_value_heads=8, head_dim=128
    ),
    "8B": lambda: _llama(hidden_size=4096, intermediate_size=14336, num_hidden_layers=32),
}
"""The shapes of Llama 3.2 1B, Qwen3 4B and Llama 3 8B."""


def _llama(**sizes: int) -> Any:
    return transformers.LlamaConfig(num_key_value_heads=8, vocab_size=128_256, max_position_embeddings=8192, **sizes)


def random_model(config: Any, device: torch.device) -> Any:
    """A bfloat16 model with random weights."""
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)


class Widths(NamedTuple):
    """The defaults turn SmolLM2-135M into a model of 7.6B parameters."""

    stream: int = 4224
    mlp: int = 14336
    heads: int = 48
    vocabulary: int = 128_256


def _wider_config(small: Any, widths: Widths) -> Any:
    config = type(small).from_dict(small.to_dict())
    config.head_dim = small.hidden_size // small.num_attention_heads
    config.hidden_size = widths.stream
    config.intermediate_size = widths.mlp
    config.vocab_size = widths.vocabulary
    config.num_attention_heads = widths.heads
    config.num_key_value_heads = widths.heads * small.num_key_value_heads // small.num_attention_heads
    config.tie_word_embeddings = False
    config.rms_norm_eps *= small.hidden_size / widths.stream
    return config


@torch.no_grad()
def save_widened(source: Path, target: Path, widths: Widths, device: torch.device) -> None:
    """Widen a small Llama model into a large one that behaves as it does.

    A study of a random model finds no behaviour, and stops before its costly stages. Here the added heads and neurons
    compute on real values and write nothing, and the residual stream is rotated so that it fills the new width.
    """
    small = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).to(device)
    large = random_model(_wider_config(small.config, widths), device)
    rotation = torch.linalg.qr(torch.randn(widths.stream, small.config.hidden_size, device=device)).Q
    norm_ratio = (small.config.hidden_size / widths.stream) ** 0.5

    def copy_reader(wide: Any, narrow: Any, norm: Any) -> None:
        wide.weight[: len(narrow.weight)] = (narrow.weight * norm.weight * norm_ratio) @ rotation.T

    def copy_writer(wide: Any, narrow: Any) -> None:
        wide.weight.zero_()
        wide.weight[:, : narrow.weight.shape[1]] = rotation @ narrow.weight

    vocabulary = small.config.vocab_size
    large.model.embed_tokens.weight[:vocabulary] = small.model.embed_tokens.weight @ rotation.T
    for wide, narrow in zip(large.model.layers, small.model.layers, strict=True):
        for name in ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"):
            copy_reader(wide.get_submodule(name), narrow.get_submodule(name), narrow.input_layernorm)
        for name in ("mlp.gate_proj", "mlp.up_proj"):
            copy_reader(wide.get_submodule(name), narrow.get_submodule(name), narrow.post_attention_layernorm)
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            copy_writer(wide.get_submodule(name), narrow.get_submodule(name))
    copy_reader(large.lm_head, small.lm_head, small.model.norm)

    # The added tokens must never be written, so each gets the row of the token that is least likely in a sample.
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    sample = tokenizer("Why is the sky blue? Air scatters blue light most.", return_tensors="pt").input_ids
    least_likely = small(sample.to(device)).logits[0].log_softmax(-1).amax(0).argmin()
    large.lm_head.weight[vocabulary:] = large.lm_head.weight[least_likely].clone()
    large.save_pretrained(target, max_shard_size="4GB")
    tokenizer.save_pretrained(target)
