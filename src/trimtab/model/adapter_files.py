"""The files of a peft adapter: which of them count, which base model they are for, and which adapters are refused."""

from pathlib import Path
from typing import Any

from trimtab.core.errors import BadInput
from trimtab.model.model_files import ADAPTER_CONFIG, ADAPTER_PREFIX, TOKENIZER_PATTERNS, settings_in

WEIGHTS = "adapter_model.safetensors"
PATTERNS = (ADAPTER_CONFIG, WEIGHTS, *TOKENIZER_PATTERNS)
"""A fine-tune is often saved with its tokenizer, whose chat template may differ from the base model's."""

_MERGE = "Merge it with peft's `merge_and_unload()`, and give the folder of the merged model and its tokenizer."
_UNSUPPORTED_SETTINGS = {
    "alora_invocation_tokens": "acts only after certain tokens",
    "layer_replication": "repeats some of the model's blocks",
    "megatron_config": "needs Megatron's own code",
}


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def holds_weights(folder: Path) -> bool:
    """Whether a folder has a whole model's weights."""
    return any(folder.glob("model*.safetensors"))


def checked_settings(name: str, folder: Path) -> dict[str, Any]:
    """An adapter's configuration. An adapter that cannot be loaded safely and edited rightly is refused."""
    if not is_adapter(folder):
        raise BadInput(
            f"The adapter {name!r} has no {ADAPTER_CONFIG}. Give a folder that peft's `save_pretrained` wrote."
        )
    if not (folder / WEIGHTS).is_file():
        raise BadInput(
            f"The adapter {name!r} has no {WEIGHTS}. A pickled one, such as adapter_model.bin, can run code when it is "
            "loaded. Save it again with `save_pretrained(folder, safe_serialization=True)`."
        )
    settings = settings_in(folder / ADAPTER_CONFIG)
    if settings.get("peft_type") != "LORA":
        raise BadInput(f"The adapter {name!r} has the type {settings.get('peft_type')!r}, and is no LoRA. {_MERGE}")
    for key, what_it_does in _UNSUPPORTED_SETTINGS.items():
        if settings.get(key):
            raise BadInput(f"The adapter {name!r} {what_it_does} (`{key}`), which trimtab does not support.")
    return settings


def named_base(settings: dict[str, Any], folder: Path) -> str | None:
    """The hub id or the folder of the base model that an adapter names. None if it names a path that is not here."""
    name = settings.get("base_model_name_or_path")
    if not (isinstance(name, str) and name):
        return None
    # A relative path was relative to where training ran, which is usually a folder above the adapter's.
    for above in folder.parents:
        if (above / name / "config.json").is_file():
            return str((above / name).resolve())
    is_a_path = name.startswith((".", "/", "~")) or name.count("/") > 1 or "\\" in name
    return None if is_a_path else name


def has_own_tokenizer(files: dict[str, str]) -> bool:
    """Whether a model's files include a tokenizer that was saved with its adapter."""
    return f"{ADAPTER_PREFIX}tokenizer_config.json" in files
