"""Tokenizers that can spell any text, model-written chat templates, and tiny models that carry them."""

import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

ROLES = ["<|user|>", "<|assistant|>", "<|system|>", "<|end|>"]

_TURNS = "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}"
USUAL = _TURNS + "{% if add_generation_prompt %}<|assistant|>{% endif %}"
ENDS_IN_NEWLINE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
SPACE_BEFORE_REPLY = (
    "{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
ENDS_IN_SPACE = SPACE_BEFORE_REPLY.replace("Assistant:", "Assistant: ")


def opening_with(text):
    """The usual template, with more text at the end of its generation prompt."""
    return _TURNS + "{% if add_generation_prompt %}<|assistant|>" + text + "{% endif %}"


def _wrapped(core, template, special, plain):
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>")
    made.add_tokens([*ROLES, *special], special_tokens=True)
    made.add_tokens(list(plain))
    made.chat_template = template
    return made


def byte_tokenizer(template=USUAL, special=(), plain=()):
    """A token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return _wrapped(core, template, special, plain)


def sentencepiece_tokenizer(template=USUAL):
    """A token for each character, and `▁Y`. As in Llama's, the start of a text gets a `▁`."""
    pieces = ["▁", "▁Y", "\n", *string.ascii_letters, *string.punctuation]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("▁", "Y")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    return _wrapped(core, template, (), ())


def model(tokenizer):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=512,
        initializer_range=0.2,
        tie_word_embeddings=False,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
    )
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


def save(folder, tokenizer, made=None):
    (made or model(tokenizer)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
