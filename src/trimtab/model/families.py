"""Where each model family keeps its parts."""

from typing import Any, Literal

from pydantic import Field, model_validator

from trimtab.core.errors import BadInput
from trimtab.core.spec import Spec


class Family(Spec):
    """Module names. The defaults are Llama's."""

    decoder: str = "model"
    """Within the whole model, the text model below the output head."""
    embeddings: tuple[str, ...] = ("embed_tokens",)
    """Within the decoder, as are `blocks` and `final_norm`."""
    blocks: str = "layers"
    """The list of blocks."""
    final_norm: str | None = "norm"
    """The norm after the last block."""
    attention_out: tuple[str, ...] = ("self_attn.o_proj",)
    """Within a block, the matrix that the heads write through. A hybrid has one name for each kind of block."""
    mlp: str = "mlp"
    """Within a block, the MLP."""
    mlp_out: str = "mlp.down_proj"
    """The matrix that the neurons write through, or the parameter that holds those of all experts."""
    experts_axis: Literal[1, 2] | None = None
    """Of that parameter, the axis of the residual stream. Its shape cannot tell, since it may be square."""
    beside_experts: tuple[str, ...] = ()
    """In a model with experts, the other matrices that neurons write through: a shared expert's, or a dense MLP's."""
    post_norms: tuple[str, str] | None = None
    """The norms that follow attention and the MLP, before they are added to the stream."""
    gain_offset: float = 0
    """What such a norm adds to its weight to get its gain."""
    residual_multiplier: str | None = None
    """The setting that attention's and the MLP's outputs are multiplied by, as they are added to the stream."""
    logit_multiplier: str | None = None
    """The setting that the logits are multiplied by."""
    logit_divisor: str | None = None
    """The setting that the logits are divided by."""
    biases: dict[Literal["heads", "residual"], str | None] = Field(default_factory=dict)
    """The sites that a bias can add to, each with the setting that gives the model that bias, if it takes one."""
    attention: Literal["plain", "special", "recurrent"] = "plain"
    """`special` has more than a softmax over masked scores. `recurrent` cannot be described by a mask."""
    vision: bool = False
    """It is a vision-language wrapper."""
    masked_head: str | None = None
    """Within the whole model. Only an encoder has one, and it has no final norm."""

    @model_validator(mode="before")
    @classmethod
    def _like_a_known_one(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        if value not in FAMILIES:
            raise ValueError(f"there is no layout called {value!r}; choose from {', '.join(FAMILIES)}")
        return dict(FAMILIES[value])


def _wrapped(text: Family) -> Family:
    return text.model_copy(update={"decoder": "model.language_model", "vision": True})


_BIASED: Any = {"heads": None, "residual": None}
_SWITCHED: Any = {"heads": "attention_bias"}
_POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
_GEMMA = Family(post_norms=_POST_NORMS, gain_offset=1, biases=_SWITCHED)
_LLAMA = Family(biases=_SWITCHED | {"residual": "mlp_bias"})
_OLMO = Family(post_norms=_POST_NORMS, biases=_SWITCHED)
_EXPERTS = Family(mlp_out="mlp.experts.down_proj", experts_axis=1)
_QWEN_EXPERTS = _EXPERTS.model_copy(update={"beside_experts": ("mlp.shared_expert.down_proj", "mlp.down_proj")})
_RECURRENT: Any = {"attention_out": ("self_attn.o_proj", "linear_attn.out_proj"), "attention": "recurrent"}
_HYBRID = Family(**_RECURRENT)
_HYBRID_EXPERTS = _QWEN_EXPERTS.model_copy(update=_RECURRENT)
_LLAMA4 = Family(
    mlp="feed_forward",
    mlp_out="feed_forward.experts.down_proj",
    experts_axis=2,
    beside_experts=("feed_forward.shared_expert.down_proj", "feed_forward.down_proj"),
    biases=_SWITCHED,
    attention="special",
)

FAMILIES = {
    "bert": Family(
        decoder="bert",
        embeddings=(),
        blocks="encoder.layer",
        final_norm=None,
        attention_out=("attention.output.dense",),
        mlp="output.dense",
        mlp_out="output.dense",
        attention="special",
        masked_head="cls",
    ),
    "cohere2": Family(logit_multiplier="logit_scale", biases=_SWITCHED),
    "deepseek_v3": Family(
        mlp_out="mlp.experts.down_proj",
        experts_axis=1,
        beside_experts=("mlp.shared_experts.down_proj", "mlp.down_proj"),
        biases=_SWITCHED,
        attention="special",
    ),
    "gemma2": _GEMMA.model_copy(update={"attention": "special"}),
    "gemma3": _wrapped(_GEMMA),
    "gemma3_text": _GEMMA,
    "glm4": Family(post_norms=("post_self_attn_layernorm", "post_mlp_layernorm")),
    "gpt2": Family(
        decoder="transformer",
        embeddings=("wte", "wpe"),
        blocks="h",
        final_norm="ln_f",
        attention_out=("attn.c_proj",),
        mlp_out="mlp.c_proj",
        biases=_BIASED,
    ),
    "gpt_neox": Family(
        decoder="gpt_neox",
        embeddings=("embed_in",),
        final_norm="final_layer_norm",
        attention_out=("attention.dense",),
        mlp_out="mlp.dense_4h_to_h",
        biases=_BIASED,
    ),
    "gpt_oss": Family(mlp_out="mlp.experts.down_proj", experts_axis=2, biases=_BIASED, attention="special"),
    "granite": Family(residual_multiplier="residual_multiplier", logit_divisor="logits_scaling", biases=_LLAMA.biases),
    "llama": _LLAMA,
    "llama4": _LLAMA4.model_copy(update={"decoder": "language_model.model", "vision": True}),
    "llama4_text": _LLAMA4,
    "ministral3": Family(),
    "mistral": Family(),
    "mistral3": _wrapped(Family()),
    "mixtral": _EXPERTS,
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "phi": Family(final_norm="final_layernorm", attention_out=("self_attn.dense",), mlp_out="mlp.fc2", biases=_BIASED),
    "phi3": Family(),
    "qwen2": Family(),
    "qwen2_moe": _QWEN_EXPERTS,
    "qwen3": Family(biases=_SWITCHED),
    "qwen3_5": _wrapped(_HYBRID),
    "qwen3_5_moe": _wrapped(_HYBRID_EXPERTS),
    "qwen3_5_moe_text": _HYBRID_EXPERTS,
    "qwen3_5_text": _HYBRID,
    "qwen3_moe": _QWEN_EXPERTS,
    "smollm3": _LLAMA,
}

_UNSUPPORTED = {
    "gemma3n": "each of their blocks mixes several residual streams, so a layer has no one stream to read or edit",
    "gemma4": (
        "their blocks rescale the residual stream, and can add an embedding of their own to it and reuse earlier "
        "blocks' keys and values, so an edit could be neither applied nor scored rightly"
    ),
}


def family_of(model_type: str) -> Family:
    """The family of a `model_type` from config.json. An unknown or unsupported type is refused."""
    if reason := _UNSUPPORTED.get(model_type.removesuffix("_text")):
        raise BadInput(f"trimtab cannot work with {model_type!r} models: {reason}. It knows {', '.join(FAMILIES)}.")
    if model_type not in FAMILIES:
        raise BadInput(
            f"trimtab does not know the layout of {model_type!r} models. It knows {', '.join(FAMILIES)}. "
            "If this one is built like one of those, say so with `model.layout`, which can also name each module."
        )
    return FAMILIES[model_type]
