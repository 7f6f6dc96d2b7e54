"""Load a model's tokenizer and chat template from its folder."""

import json
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import transformers

from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.model.chat_template import ChatTemplate
from trimtab.model.loading import loading_options
from trimtab.model.source import ModelSource
from trimtab.model.tokens import Encoder

_PROCESSOR_FILES = ("chat_template.json", "processor_config.json")
"""Where a vision-language model's processor may keep the template. The tokenizer does not look there."""
_ENCODERS_KEPT = 4


def load_tokenizer(source: ModelSource) -> Any:
    """The model's transformers tokenizer."""
    with loading_options(source, "tokenizer") as options:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.tokenizer_folder, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where the files are missing.
        raise BadInput(f"The model {source.spec.id!r} has no tokenizer. Save the tokenizer in the same folder.")
    return tokenizer


@dataclass(frozen=True)
class _EncoderRequest:
    """A model whose encoder is wanted. Two requests are equal if they would give the same encoder."""

    key: str
    source: ModelSource = field(compare=False)


def load_encoder(source: ModelSource) -> Encoder:
    """The encoder that turns prompts and replies into this model's tokens, as the study asks.

    A run asks for it several times, and a real tokenizer is slow to load. So callers share it, and must not change it.
    """
    # The device and the precision are left out, since a run asks both before and after it has chosen them.
    settings = source.spec.model_dump(mode="json", exclude={"device", "dtype"})
    key = digest([str(source.folder), str(source.tokenizer_folder), source.files, settings])
    return _encoder(_EncoderRequest(key, source))


@lru_cache(_ENCODERS_KEPT)
def _encoder(request: _EncoderRequest) -> Encoder:
    source = request.source
    spec = source.spec
    tokenizer = load_tokenizer(source)
    if spec.template and tokenizer.chat_template is None:
        tokenizer.chat_template = _processor_template(source)
    encoder = Encoder(
        tokenizer,
        system=spec.system,
        bidirectional=bool(source.family.masked_head),
        thinking=spec.thinking,
        bos=spec.bos,
        template=spec.template,
    )
    if encoder.has_template and ChatTemplate(tokenizer).drops_user_text:
        raise BadInput(
            f"The chat template of the model {spec.id!r} leaves out what the user says. "
            "Correct the template, or set `model.template: false` to give the model plain text."
        )
    return encoder


def _processor_template(source: ModelSource) -> str | None:
    for name in _PROCESSOR_FILES:
        path = source.folder / name
        if not path.is_file():
            continue
        remedy = "Correct the file, or set `model.template: false` to give the model plain text."
        try:
            settings = json.loads(path.read_bytes())
        except ValueError as error:
            raise BadInput(f"The {name} of the model {source.spec.id!r} is not valid: {error}. {remedy}") from error
        template = settings.get("chat_template") if isinstance(settings, dict) else None
        if isinstance(template, str):
            return template
        if name == "chat_template.json":
            raise BadInput(f"The {name} of the model {source.spec.id!r} has no text under `chat_template`. {remedy}")
    return None
