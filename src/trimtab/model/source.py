"""Find a model's files, on disk or on the hub, and fingerprint them without loading them."""

import glob
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.core.background import map_while_importing
from trimtab.core.code_hash import package_hash
from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest, file_digest
from trimtab.model import model_files
from trimtab.model.families import Family, family_of
from trimtab.model.spec import ModelSpec

_BACKEND = "exact"


class NotFetched(BadInput):
    """A model is not a folder and could not be fetched, so nothing is known about its files."""


@cache
def _library_versions() -> dict[str, str]:
    return {name: version(name) for name in ("torch", "transformers")}


def fingerprint_of(files: Mapping[str, str]) -> str:
    """The fingerprint of a model, from the SHA-256 of each of its files by name. Stray files do not count."""
    return digest({name: files[name] for name in model_files.fingerprinted_files(files)})


@dataclass(frozen=True)
class ModelSource:
    """A model's files on this machine, and what the study says about the model."""

    spec: ModelSpec
    folder: Path
    revision: str | None
    """The hub commit, or None for a folder."""
    files: dict[str, str]
    """The SHA-256 of each file, by its name."""

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.files)

    @property
    def provenance(self) -> dict[str, Any]:
        """What a record says of the model that it was made with."""
        weights = {name: sha for name, sha in self.files.items() if name.endswith(".safetensors")}
        others = {name: sha for name, sha in self.files.items() if name not in weights}
        about = {"id": self.spec.id, "revision": self.revision, "fingerprint": self.fingerprint}
        return about | {"weights": digest(weights), "configuration_tokenizer_and_template": others}

    @property
    def config(self) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / "config.json").read_bytes()))
        except (ValueError, TypeError) as error:
            raise BadInput(f"The config.json of the model {self.spec.id!r} is not valid: {error}.") from error

    @property
    def family(self) -> Family:
        return self.spec.layout or family_of(self.config.get("model_type", ""))

    @property
    def identity(self) -> dict[str, Any]:
        """All that the model's outputs depend on. Its name and location are not part of that."""
        return {
            "fingerprint": self.fingerprint,
            "engine": f"{_BACKEND}-{package_hash(f'trimtab.backends.{_BACKEND}')[:12]}",
            "libraries": dict(_library_versions()),
            **self.spec.model_dump(mode="json", exclude={"id", "revision"}),
        }


def _download(spec: ModelSpec, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        """Shows nothing for a model that is already here."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options, delay=2)

        def display(self, *args: Any, **options: Any) -> bool:
            return self.format_dict["elapsed"] > self.delay and super().display(*args, **options)

    # On the hub `*` also matches a slash. This leaves out the subfolders that do not start like the templates' one.
    other_subfolders = f"[!{model_files.TEMPLATE_FOLDER[0]}]*/*"
    options: Any = {"allow_patterns": patterns, "ignore_patterns": other_subfolders, "tqdm_class": LateBar}
    try:
        return Path(snapshot_download(spec.id, revision=spec.revision, **options))
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
        at = f" at revision {spec.revision!r}" if spec.revision else ""
        raise NotFetched(
            f"The model {spec.id!r}{at} is not a folder and could not be fetched from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). Check its name; for a gated model, run `hf auth login`."
        ) from error


def _files_matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def _refuse_adapter(spec: ModelSpec, folder: Path) -> None:
    """transformers would apply an adapter wherever peft is installed, and its weights are not in the fingerprint."""
    if (folder / model_files.ADAPTER_CONFIG).exists():
        raise BadInput(
            f"The model {spec.id!r} holds a PEFT adapter ({model_files.ADAPTER_CONFIG}), and trimtab takes only whole "
            "models. Merge the adapter with `peft.PeftModel.from_pretrained(base, adapter).merge_and_unload()`, and "
            "save the result and its tokenizer to a new folder. To use the base model alone, move the adapter away."
        )


def locate(spec: ModelSpec, *, weights: bool = True, hash_of: Callable[[Path], str] = file_digest) -> ModelSource:
    """Find a model's files and hash them.

    Without `weights`, the weights are neither fetched nor hashed, and the fingerprint is not the model's.
    """
    patterns = list(model_files.STANDARD_PATTERNS)
    if spec.trust_remote_code:
        patterns += model_files.REMOTE_CODE_PATTERNS
    if weights:
        patterns.append("model*.safetensors")
    local = Path(spec.id).is_absolute() and Path(spec.id).is_dir()
    folder = Path(spec.id) if local else _download(spec, [*patterns, model_files.ADAPTER_CONFIG])
    revision = None if local else folder.name

    _refuse_adapter(spec, folder)
    if not (folder / "config.json").is_file():
        raise BadInput(f"The model {spec.id!r} has no config.json. Give a model saved by transformers.")
    shards = [glob.escape(shard) for shard in model_files.shards_named_in(folder)]
    if weights:
        patterns += shards
        if revision and len(_files_matching(folder, shards)) < len(shards):
            _download(spec.model_copy(update={"revision": revision}), shards)

    candidates = _files_matching(folder, [*patterns, model_files.VERSIONED_VOCABULARY])
    names = sorted(model_files.fingerprinted_files(candidates))
    has_pickles = any(folder.glob("pytorch_model*.bin")) and local
    has_safetensors = bool(_files_matching(folder, ["model.safetensors", *shards]))
    if (weights or has_pickles) and not has_safetensors:
        raise BadInput(
            f"The model {spec.id!r} has no model*.safetensors weights. Other formats can run code when they are "
            "loaded, so convert them to safetensors first."
        )
    hashes = map_while_importing(hash_of, [folder / name for name in names])
    return ModelSource(spec, folder, revision, dict(zip(names, hashes, strict=True)))


def licence_files(source: ModelSource) -> list[Path]:
    """The model's licences and notices. Those of a hub model are fetched here, since only an export needs them."""
    if source.revision:
        pinned = source.spec.model_copy(update={"revision": source.revision})
        # The hub's client warns when nothing matches, so a file that every model has is asked for too.
        _download(pinned, [*model_files.LICENCE_PATTERNS, "config.json"])
    return sorted(path for path in source.folder.iterdir() if path.is_file() and model_files.is_licence(path.name))
