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


def tokenizer(template=TEMPLATE, adds_bos=True):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(SPECIAL + WORDS)}, unk_token="<unk>"))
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


def model(family="llama", seed=0):
    torch.manual_seed(seed)
    made = transformers.AutoModelForCausalLM.from_config(CONFIGS[family](), attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in made.named_parameters():
            if parameter.ndim == 1:
                parameter.normal_(0 if name.endswith("bias") else 1, 0.3)
    return made.eval().requires_grad_(False)


def save(folder, made=None):
    (made or model()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder
