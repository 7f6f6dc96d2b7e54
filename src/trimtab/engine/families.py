"""Where each model family keeps its parts."""

from dataclasses import dataclass

from trimtab.core.errors import BadInput


@dataclass(frozen=True)
class Family:
    """Module names within the base model, the part below the output head."""

    blocks: str
    final_norm: str | None
    neurons_out: str
    """Within a block, the matrix through which its MLP's neurons write."""
    masked_head: str | None = None
    """Within the whole model. Only an encoder has one, and it has no final norm."""


_LLAMA = Family(blocks="layers", final_norm="norm", neurons_out="mlp.down_proj")

FAMILIES = {
    "bert": Family(blocks="encoder.layer", final_norm=None, neurons_out="output.dense", masked_head="cls"),
    "gpt2": Family(blocks="h", final_norm="ln_f", neurons_out="mlp.c_proj"),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
}


def family_of(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise BadInput(f"trimtab does not know the layout of {model_type!r} models. It knows {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]
