"""Which files of a folder are the model's own, and which are its licence.

Everything else, such as notes or training data, is neither fingerprinted nor exported.
"""

import json
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trimtab.core.errors import BadInput

WEIGHT_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_PREFIX = "adapter/"
"""In a model's table of files, the names of its adapter's files start with this."""
TEMPLATE_FOLDER = "additional_chat_templates"

TOKENIZER_PATTERNS = (
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATE_FOLDER}/*.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "tokenizer.json",
    "tokenizer.[0-9]*.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "tokenizer.model",
    "tiktoken.model",
    "*.tiktoken",
    "spiece.model",
    "sentencepiece.model",
    "sentencepiece.bpe.model",
    "spm.model",
    "spm_char.model",
    "bpe.codes",
    "dict.txt",
    "byte_maps.json",
    "emoji.json",
    "entity_vocab.json",
    "normalizer.json",
    "word_pronunciation.json",
    "word_shape.json",
)
"""The files that transformers reads for a model's tokenizer, chat template and processor."""

STANDARD_PATTERNS = ("config.json", "generation_config.json", WEIGHT_INDEX, *TOKENIZER_PATTERNS)

VERSIONED_VOCABULARY = "tokenizer.model.*"
"""transformers falls back on such a file, as in `tokenizer.model.v3`, where there is no `tokenizer.json`."""

REMOTE_CODE_PATTERNS = ("*.py", "*.json", "*.jinja", "*.txt", "*.model")
"""A model's own code, and the kinds of file that it may open under any name."""

LICENCE_PATTERNS = (
    "*[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*",
    "*[Nn][Oo][Tt][Ii][Cc][Ee]*",
    "*[Cc][Oo][Pp][Yy][Ii][Nn][Gg]*",
    "*[Uu][Ss][Ee]_[Pp][Oo][Ll][Ii][Cc][Yy]*",
)
"""What to ask the hub for. `is_licence` decides among the files that match."""

_LICENCE_WORD = "(?:LICEN[CS]ES?|NOTICES?|COPYING|USE_POLICY)"
_DOCUMENT_SUFFIX = r"(?:\.(?:md|txt|rst|pdf|html))?"
_PLAIN_LICENCE = re.compile(rf"(?:(?:model|third[-_]party)[-_])?{_LICENCE_WORD}{_DOCUMENT_SUFFIX}", re.IGNORECASE)
_CAPITALISED_LICENCE = re.compile(rf"(?:[A-Z_-]+[-_])?{_LICENCE_WORD}(?:[-_.][A-Z0-9][\w.-]*)?{_DOCUMENT_SUFFIX}")
_DATA_SUFFIXES = (".py", ".json", ".jsonl", ".csv", ".model", ".jinja", ".safetensors")


def is_licence(name: str) -> bool:
    """Whether a file is a licence or a notice: `license.txt` and `LICENSE-MODEL` are, and `license_keys.txt` is not."""
    if name.endswith(_DATA_SUFFIXES):
        return False
    return bool(_PLAIN_LICENCE.fullmatch(name) or _CAPITALISED_LICENCE.fullmatch(name))


def standard_files(names: Collection[str]) -> list[str]:
    """Those of a folder's files that transformers itself reads, apart from the weights."""
    patterns = list(STANDARD_PATTERNS)
    if "tokenizer.json" not in names:
        patterns.append(VERSIONED_VOCABULARY)
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def is_tokenizer_file(name: str) -> bool:
    """Whether a file belongs to the tokenizer or its chat template, and not to an image or audio processor."""
    return "processor" not in name and any(fnmatchcase(name, pattern) for pattern in TOKENIZER_PATTERNS)


def fingerprinted_files(names: Collection[str]) -> list[str]:
    """Those of a folder's files that can change what the model does.

    The rule uses names alone, so it also applies to the table of files that a stored result holds. Python files are
    listed only for a model that may run its own code. Such code can open any file, so then all but licences count.
    """
    if any(name.endswith(".py") for name in names):
        return [name for name in names if not is_licence(name)]
    of_adapter = [name for name in names if name.startswith(ADAPTER_PREFIX)]
    names = [name for name in names if name not in of_adapter]
    if WEIGHT_INDEX in names:
        weights = [name for name in names if name.endswith(".safetensors")]
    else:
        weights = [name for name in names if name == "model.safetensors"]
    return [*standard_files(names), *weights, *of_adapter]


def settings_in(path: Path) -> dict[str, Any]:
    """The keys of a JSON file. There are none if the file is absent."""
    if not path.is_file():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise BadInput(f"The {path.name} of the model in {path.parent} is not valid: {error}.") from error


def shards_named_in(folder: Path) -> list[str]:
    """The weight files that the folder's index names. Weights that could not be fingerprinted are refused."""
    remedy = "Load the model in transformers, and write it to a new folder with `save_pretrained`."
    elsewhere = settings_in(folder / "config.json").get("transformers_weights")
    if elsewhere not in (None, "model.safetensors", WEIGHT_INDEX):
        raise BadInput(f"The config.json in {folder} takes its weights from {elsewhere!r}, an unusual file. {remedy}")
    weight_map = settings_in(folder / WEIGHT_INDEX).get("weight_map", {})
    if not isinstance(weight_map, dict):
        raise BadInput(f"The {WEIGHT_INDEX} in {folder} does not map weights to files. {remedy}")
    shards = sorted({str(shard) for shard in weight_map.values()})
    for shard in shards:
        if Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise BadInput(
                f"The {WEIGHT_INDEX} in {folder} names {shard!r}, which is no safetensors file beside it. {remedy}"
            )
    return shards


def remote_code_files(folder: Path, names: Iterable[str]) -> list[str]:
    """The modules that the model's configuration names, those that they import, and the files that they name."""
    names = list(names)
    settings = [settings_in(folder / name) for name in standard_files(names) if name.endswith("config.json")]
    classes = json.dumps([keys.get("auto_map") for keys in settings])
    pending = [f"{module}.py" for module in re.findall(r'(\w+)\.\w+"', classes)]
    used: set[str] = set()
    while pending:
        name = pending.pop()
        if name in used or name not in names:
            continue
        used.add(name)
        if name.endswith(".py"):
            code = (folder / name).read_text(encoding="utf-8", errors="replace")
            imported = re.findall(r"^\s*from \.(\w+) import", code, re.MULTILINE)
            for listed in re.findall(r"^\s*from \. import (\([^)]*\)|.*)", code, re.MULTILINE):
                imported += re.findall(r"\w+", listed)
            pending += [f"{module}.py" for module in imported]
            pending += [other for other in names if f'"{other}"' in code or f"'{other}'" in code]
    return sorted(used)
