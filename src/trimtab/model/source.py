"""A model's files on this machine, and its fingerprint."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.core.code_hash import package_hash
from trimtab.core.errors import BadInput
from trimtab.core.hashing import digest
from trimtab.model import adapter_files, model_files
from trimtab.model.families import Family, family_of
from trimtab.model.spec import ModelLocation, ModelSpec

_BACKEND = "exact"
LOCATION_KEYS = frozenset(ModelLocation.model_fields)
"""The keys of a ModelSpec that say where its files are. What the files hold is in the fingerprint."""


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
    adapter_folder: Path | None = None

    @property
    def name(self) -> str:
        """What to call the model."""
        return f"{self.spec.id} with the adapter {self.spec.adapter}" if self.spec.adapter else self.spec.id

    @property
    def base(self) -> "ModelSource":
        """The model without its adapter."""
        files = {name: sha for name, sha in self.files.items() if not name.startswith(model_files.ADAPTER_PREFIX)}
        return ModelSource(self.spec.model_copy(update={"adapter": None}), self.folder, self.revision, files)

    @property
    def tokenizer_folder(self) -> Path:
        """An adapter that was saved with a tokenizer is run with that one."""
        has_its_own = self.adapter_folder and adapter_files.has_own_tokenizer(self.files)
        return self.adapter_folder if self.adapter_folder and has_its_own else self.folder

    @property
    def fingerprint(self) -> str:
        return fingerprint_of(self.files)

    @property
    def provenance(self) -> dict[str, Any]:
        """What a record says of the model that it was made with."""
        weights = {name: sha for name, sha in self.files.items() if name.endswith(".safetensors")}
        others = {name: sha for name, sha in self.files.items() if name not in weights}
        about = {"id": self.spec.id, "revision": self.revision, "fingerprint": self.fingerprint}
        if self.spec.adapter:
            about["adapter"] = self.spec.adapter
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
            **self.spec.model_dump(mode="json", exclude=set(LOCATION_KEYS)),
        }
