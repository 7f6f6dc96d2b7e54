"""Load a model's tokenizer and chat template from its folder."""

from typing import Any

import transformers

from trimtab.core.errors import BadInput
from trimtab.engine.loading import loading_options
from trimtab.engine.source import ModelSource
from trimtab.engine.tokens import Encoder


def load_tokenizer(source: ModelSource) -> Any:
    with loading_options(source, "tokenizer") as options:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source.folder, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one where the files are missing.
        raise BadInput(f"The model {source.spec.id!r} has no tokenizer. Save the tokenizer in the same folder.")
    return tokenizer


def load_encoder(source: ModelSource) -> Encoder:
    spec = source.spec
    return Encoder(load_tokenizer(source), spec.system, bool(source.family.masked_head), spec.thinking, spec.bos)
