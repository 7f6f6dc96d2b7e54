"""trimtab's own safetensors file, which holds any edit."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from trimtab.core.edit import Edit, header_of
from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.data.fitted_rows import FITTED_ON
from trimtab.export.base import EXPORTERS, ExportRequest, Reloaded
from trimtab.export.runtimes import Requirement, Runtime
from trimtab.model.families import Family
from trimtab.model.signature import PREFIX, difference
from trimtab.model.source import ModelSource


@dataclass(frozen=True)
class Steering:
    """An evaluated edit, which knows the model that it was made for."""

    edit: Edit
    about: Record
    signature: Mapping[str, np.ndarray]

    @classmethod
    def read(cls, path: Path) -> "Steering":
        """Read a file that this format wrote."""
        try:
            about = {key: value for key, value in header_of(path).items() if key not in ("steps", "gate", FITTED_ON)}
            if "monitor" in about:
                raise BadInput(f"{path.name} is a monitor, which `trimtab.load_monitor` reads, and not an edit.")
            signature = {name: values for name, values in load_file(path).items() if name.startswith(PREFIX)}
            return cls(Edit.load(path), about, signature)
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise BadInput(
                f"{path.name} is not an edit that trimtab wrote. A study's `direction` can test it."
            ) from error

    def apply(self, model: Any, prompt_length: int | None = None) -> AbstractContextManager[Any]:
        """Edit a transformers model inside a `with` block. Its weights are not changed.

        What is first given to the model is the prompt. For one pass over a prompt and a reply, give `prompt_length`.
        """
        from trimtab.model.hooks import applied
        from trimtab.model.layout import Layout

        if hasattr(model, "get_base_model"):  # peft's wrapper runs the model inside it, which has the adapter's layers.
            model = model.get_base_model()
        if unlike := difference(self.signature, model):
            made_for = self.about["model"].get("id", "one model")
            if adapter := self.about["model"].get("adapter"):
                made_for += f" with the adapter {adapter}, unmerged"
            raise BadInput(f"This edit was made for {made_for}, and this model is not that one: {unlike}.")
        described = self.about["model"]["layout"]
        family = Family(**described) if described else None
        first_token = self.about["model"].get("first_token")
        return applied(Layout(model, family), self.edit, prompt_length, first_token)


@EXPORTERS.register("safetensors")
class Native:
    """Writes any edit, with its verdict, its lineage and the signature of its model."""

    file: str | None = "edit.safetensors"
    runtimes: tuple[Runtime, ...] = ("transformers",)

    def obstacle(self, edit: Edit, source: ModelSource) -> str | None:
        return None

    def requirements(self, edit: Edit, source: ModelSource, chosen: Runtime | None) -> list[Requirement]:
        return []

    def write(self, folder: Path, request: ExportRequest) -> None:
        request.edit.save(folder / str(self.file), request.header, request.signature)

    def reloaded(self, folder: Path, source: ModelSource) -> Reloaded:
        from trimtab.model.loading import load_weights

        return partial(Steering.read(folder / str(self.file)).apply, load_weights(source))
