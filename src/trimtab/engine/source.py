"""Find a model's files, on disk or on the hub, and fingerprint them without loading them."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest, file_digest
from trimtab.engine.families import Family, family_of
from trimtab.engine.spec import ModelSpec

ENGINE_VERSION = 3
"""Part of every key that involves a model. Raise it when a change to the engine alters results."""

_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]


def fingerprint_of(files: Mapping[str, str]) -> str:
    """The fingerprint of a model, from the SHA-256 of each of its files by name."""
    return digest(dict(files))


@dataclass(frozen=True)
class ModelSource:
    spec: ModelSpec
    folder: Path
    revision: str | None
    """The hub commit, or None for a folder."""
    files: dict[str, str]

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
            "engine": ENGINE_VERSION,
            "libraries": {name: version(name) for name in ("torch", "transformers")},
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

    try:
        options: Any = {"allow_patterns": patterns, "ignore_patterns": "*/*", "tqdm_class": LateBar}
        return Path(snapshot_download(spec.id, revision=spec.revision, **options))
    except (errors.HfHubHTTPError, errors.HFValidationError, errors.LocalEntryNotFoundError) as error:
        at = f" at revision {spec.revision!r}" if spec.revision else ""
        raise BadInput(
            f"The model {spec.id!r}{at} is not a folder and could not be fetched from the Hugging Face hub "
            f"({str(error).strip().splitlines()[0]}). Check its name; for a gated model, run `hf auth login`."
        ) from error


def locate(spec: ModelSpec, *, weights: bool = True) -> ModelSource:
    """Without `weights` they are neither fetched nor hashed, and the fingerprint is not the model's."""
    patterns = _FILES + ["model*.safetensors"] * weights + ["*.py"] * spec.trust_remote_code
    local = Path(spec.id).is_absolute() and Path(spec.id).is_dir()
    folder = Path(spec.id) if local else _download(spec, patterns)
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
    if not (folder / "config.json").is_file():
        raise BadInput(f"The model {spec.id!r} has no config.json. Give a model saved by transformers.")
    if weights and not any(path.suffix == ".safetensors" for path in paths):
        raise BadInput(
            f"The model {spec.id!r} has no model*.safetensors weights. Other formats can run code when they are "
            "loaded, so convert them to safetensors first."
        )
    with ThreadPoolExecutor() as pool:
        files = {path.name: sha for path, sha in zip(paths, pool.map(file_digest, paths), strict=True)}
    return ModelSource(spec, folder, None if local else folder.name, files)
