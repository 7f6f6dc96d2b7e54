"""Tiny random models, built so that faults show: random norm gains and biases, and a large initial scale."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

WORDS = [f"w{i}" for i in range(56)] + ["sorry", "sure", "(A)", "(B)", "Yes", "No"]
SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<system>", "<assistant>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} <{{ m.role }}> {{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %} <assistant>{% endif %}"
)
DEPTH, WIDTH = 4, 32

_SHARED = {"vocab_size": len(SPECIAL + WORDS), "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.2}
_LLAMA = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": DEPTH,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    **_SHARED,
}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(n_embd=WIDTH, n_layer=DEPTH, n_head=4, n_positions=128, **_SHARED),
    "llama": lambda: transformers.LlamaConfig(**_LLAMA),
    "qwen2": lambda: transformers.Qwen2Config(**_LLAMA),
    "qwen3": lambda: transformers.Qwen3Config(head_dim=16, **_LLAMA),
    # A window shorter than the prompts, which a tree's mask would override.
    "mistral": lambda: transformers.MistralConfig(sliding_window=5, **_LLAMA),
}
_WIDE = {"head_dim": 16, **_LLAMA}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"] * 2, **_WIDE}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    **{f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")},
    **{f"linear_num_{name}_heads": 2 for name in ("key", "value")},
    **_WIDE,
}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SQUARE = _LLAMA | {"intermediate_size": WIDTH, "num_experts_per_tok": 2}  # So that an expert's axes look alike.
_SHARED_EXPERT = {"num_experts": 4, "moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": WIDTH, **_SQUARE}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": WIDTH}
_MINISTRAL = {
    # Queries are scaled by their position from the fifth on.
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e4,
        "factor": 32.0,
        "original_max_position_embeddings": 4,
        "llama_4_scaling_beta": 0.5,
    },
    **_WIDE,
}
_LLAMA4 = {
    "head_dim": 16,
    "num_local_experts": 4,
    "intermediate_size_mlp": 48,
    "interleave_moe_layer_step": 2,
    "no_rope_layer_interval": 2,
    **_SQUARE,
}
EVERY_FAMILY = CONFIGS | {
    "gpt_neox": lambda: transformers.GPTNeoXConfig(**{k: v for k, v in _LLAMA.items() if k != "num_key_value_heads"}),
    "phi3": lambda: transformers.Phi3Config(pad_token_id=2, original_max_position_embeddings=128, **_LLAMA),
    "gemma2": lambda: transformers.Gemma2Config(
        sliding_window=64,
        attn_logit_softcapping=2.0,
        final_logit_softcapping=4.0,
        query_pre_attn_scalar=16,
        **_WINDOWED,
    ),
    "gemma3_text": lambda: transformers.Gemma3TextConfig(sliding_window=5, **_WINDOWED),
    "gemma3": lambda: transformers.Gemma3Config(
        text_config={"sliding_window": 64, **_WINDOWED},
        vision_config={"image_size": 8, "patch_size": 4, **_SIGLIP},
        mm_tokens_per_image=4,
        eos_token_id=2,
    ),
    "olmo2": lambda: transformers.Olmo2Config(pad_token_id=0, **_LLAMA),
    "mixtral": lambda: transformers.MixtralConfig(num_local_experts=4, **_SQUARE),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(num_experts=4, moe_intermediate_size=WIDTH, **_SQUARE),
    "gpt_oss": lambda: transformers.GptOssConfig(
        num_local_experts=4, sliding_window=64, rope_parameters={"rope_type": "default"}, **_WINDOWED | _SQUARE
    ),
    "qwen3_5_text": lambda: transformers.Qwen3_5TextConfig(**_HYBRID),
    "qwen3_5": lambda: transformers.Qwen3_5Config(text_config=_HYBRID, vision_config=_QWEN_VISION),
    "cohere2": lambda: transformers.Cohere2Config(
        sliding_window=64, sliding_window_pattern=2, logit_scale=0.5, **_LLAMA
    ),
    "deepseek_v3": lambda: transformers.DeepseekV3Config(
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        moe_intermediate_size=WIDTH,
        first_k_dense_replace=1,
        q_lora_rank=12,
        kv_lora_rank=10,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=6,
        **_SQUARE | {"num_key_value_heads": 4},
    ),
    "glm4": lambda: transformers.Glm4Config(pad_token_id=0, **_WIDE),
    "granite": lambda: transformers.GraniteConfig(
        embedding_multiplier=3.0, residual_multiplier=0.4, attention_multiplier=0.2, logits_scaling=2.0, **_LLAMA
    ),
    # Chunks that are shorter than the prompts, and queries that are scaled by their place in the row.
    "llama4_text": lambda: transformers.Llama4TextConfig(
        attention_chunk_size=5, floor_scale=9, attn_scale=1.0, **_LLAMA4
    ),
    "llama4": lambda: transformers.Llama4Config(
        text_config=_LLAMA4,
        vision_config={"image_size": 8, "patch_size": 4, **_SIGLIP}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    ),
    "ministral3": lambda: transformers.Ministral3Config(**_MINISTRAL),
    "mistral3": lambda: transformers.Mistral3Config(
        text_config={"model_type": "ministral3", **_MINISTRAL},
        vision_config={"model_type": "pixtral", "image_size": 8, "patch_size": 4, **_SIGLIP},
    ),
    "olmo3": lambda: transformers.Olmo3Config(
        pad_token_id=0, sliding_window=64, layer_types=_WINDOWED["layer_types"], **_LLAMA
    ),
    "phi": lambda: transformers.PhiConfig(**_LLAMA),
    "qwen2_moe": lambda: transformers.Qwen2MoeConfig(mlp_only_layers=[1], **_SHARED_EXPERT),
    "qwen3_5_moe_text": lambda: transformers.Qwen3_5MoeTextConfig(**_HYBRID | _SHARED_EXPERT),
    "qwen3_5_moe": lambda: transformers.Qwen3_5MoeConfig(
        text_config=_HYBRID | _SHARED_EXPERT, vision_config=_QWEN_VISION
    ),
    "smollm3": lambda: transformers.SmolLM3Config(pad_token_id=0, no_rope_layer_interval=2, **_LLAMA),
}


def tokenizer(template=TEMPLATE, adds_bos=True, words=WORDS):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIAL + words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=SPECIAL[3:],
    )
    made.chat_template = template
    return made


def auto_class(config):
    wrapped = hasattr(config, "vision_config")
    return transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM


def model(family="llama", seed=0, config=None):
    torch.manual_seed(seed)
    config = config or EVERY_FAMILY[family]()
    made = auto_class(config).from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in made.named_parameters():
            if parameter.ndim == 1 or name.endswith("bias"):
                parameter.normal_(0 if name.endswith("bias") else 1, 0.3)
    return made.eval().requires_grad_(False)


def save(folder, made=None):
    (made or model()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
