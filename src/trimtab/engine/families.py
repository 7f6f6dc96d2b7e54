"""Where each model family keeps its parts."""

from dataclasses import dataclass

from trimtab.core.errors import BadInput


@dataclass(frozen=True)
class Family:
    """Module names within the base model, the part below the output head."""

    blocks: str
    final_norm: str


_LLAMA = Family(blocks="layers", final_norm="norm")

FAMILIES = {
    "gpt2": Family(blocks="h", final_norm="ln_f"),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
}


def family_of(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise BadInput(f"trimtab does not know the layout of {model_type!r} models. It knows {', '.join(FAMILIES)}.")
    return FAMILIES[model_type]
