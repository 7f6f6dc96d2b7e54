"""Read a dictionary: a sparse autoencoder that SAELens saved, or one of Gemma Scope's."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import BadZipFile

import numpy as np
from jaxtyping import Float
from pydantic import Field
from safetensors import SafetensorError

from trimtab.core.errors import BadInput
from trimtab.core.files import Record
from trimtab.core.hashing import file_digest
from trimtab.core.result import Result
from trimtab.methods import gemma_scope

if TYPE_CHECKING:
    import torch

_CONFIG = "cfg.json"
_WEIGHTS = "sae_weights.safetensors"
_ARCHITECTURES = ("standard", "jumprelu", "topk", "gated")
_BLOCK_INPUT_HOOK = re.compile(r"blocks\.(\d+)\.hook_(?:resid_pre|in)")
_BLOCK_OUTPUT_HOOK = re.compile(r"blocks\.(\d+)\.hook_(?:resid_post|out)|[\w.]*\b(?:layers|h)\.(\d+)")


class DictionaryInfo(Result):
    """All about a dictionary but its weights."""

    layer: int
    """The layer of the residual stream that it reads."""
    architecture: str
    top_k: int | None = Field(alias="most")
    """For a TopK dictionary, the number of features that may be active at one token."""
    size: int
    """The number of features."""
    width: int
    trained_on: str | None
    """The name of the model, if the dictionary's configuration gives one."""


@dataclass(frozen=True)
class Dictionary:
    """The weights of every architecture, in one form.

    For an activation `h`, a feature's value is `h @ encoder + bias` where that passes its threshold, and otherwise 0.
    """

    encoder: Float[np.ndarray, "width features"]
    bias: Float[np.ndarray, " features"]
    threshold: Float[np.ndarray, " features"]
    decoder: Float[np.ndarray, "features width"]

    def on(self, device: "torch.device | str", top_k: int | None) -> Callable[["torch.Tensor"], "torch.Tensor"]:
        """The encoder, as a function of tensors on a device. With `top_k`, only so many features can be active."""
        import torch

        encoder = torch.tensor(self.encoder, device=device)
        bias = torch.tensor(self.bias, device=device)
        threshold = torch.tensor(self.threshold, device=device)

        def encode(states: torch.Tensor) -> torch.Tensor:
            values = states @ encoder + bias
            is_active = values > threshold
            if top_k:
                kth_largest = values.topk(top_k).values[..., -1:]
                is_active &= values >= kth_largest
            return values * is_active

        return encode


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return {name: archive[name].astype(np.float32) for name in archive}
    from safetensors.torch import load_file  # NumPy has no bfloat16.

    return {name: tensor.float().numpy() for name, tensor in load_file(path).items()}


def _in_one_form(architecture: str, config: Record, weights: dict[str, np.ndarray]) -> Dictionary:
    """Fold an architecture's own steps into an encoder, a bias and a threshold."""
    encoder, decoder = weights["W_enc"], weights["W_dec"]
    if architecture == "gated":
        gain = np.exp(weights["r_mag"])
        encoder = encoder * gain
        bias = weights["b_mag"]
        threshold = bias - gain * weights["b_gate"]
    else:
        bias = weights["b_enc"]
        threshold = weights.get("threshold", np.zeros_like(bias))
    if config.get("rescale_acts_by_decoder_norm"):
        lengths = np.linalg.norm(decoder, axis=1).clip(min=1e-12)
        encoder = encoder * lengths
        bias = bias * lengths
        decoder = decoder / lengths[:, None]
    encoded_decoder_bias = weights["b_dec"] @ encoder
    if config.get("apply_b_dec_to_input", True):
        bias = bias - encoded_decoder_bias
    loading_options = config.get("model_from_pretrained_kwargs") or {}
    if loading_options.get("center_writing_weights"):
        # The dictionary was trained on a residual stream whose mean over coordinates had been taken out.
        encoder = encoder - encoder.mean(axis=0)
    return Dictionary(encoder, bias, threshold.clip(min=0), decoder)


def _top_k(architecture: str, config: Record) -> int | None:
    if architecture == "topk":
        return config.get("k")
    activation_options = config.get("activation_fn_kwargs") or {}
    return activation_options.get("k")


@dataclass(frozen=True)
class SavedDictionary:
    """The folder that holds a dictionary."""

    folder: Path

    @property
    def identity(self) -> list[str]:
        """The hashes of its files. Where only the folder's path names the layer, that is a part of the identity."""
        weights = self._gemma_scope_weights
        if weights is None:
            return self._digests(_CONFIG, _WEIGHTS)
        if weights.name == gemma_scope.ARCHIVE and not (self.folder / gemma_scope.CONFIG).is_file():
            return [gemma_scope.hook_in_path(self.folder), *self._digests(weights.name)]
        return self._digests(gemma_scope.CONFIG, weights.name)

    def read(self) -> tuple[Dictionary, DictionaryInfo]:
        """The dictionary's weights and its description. Files that would be misread are refused."""
        try:
            return self._read()
        except (KeyError, ValueError, TypeError, AttributeError, EOFError, SafetensorError, BadZipFile) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise BadInput(
                f"{self.folder.name} is not a dictionary as SAELens or Gemma Scope saves them: {cause}."
            ) from error

    @property
    def _gemma_scope_weights(self) -> Path | None:
        """The file of weights, if the folder is one of Gemma Scope's."""
        if (self.folder / _WEIGHTS).is_file():
            return None
        paths = (self.folder / gemma_scope.TENSORS, self.folder / gemma_scope.ARCHIVE)
        return next((path for path in paths if path.is_file()), None)

    def _digests(self, *names: str) -> list[str]:
        for name in names:
            if not (self.folder / name).is_file():
                raise BadInput(
                    f"{self.folder} has no {name}. Give a folder that SAELens saved a dictionary to, or the folder "
                    "of one Gemma Scope dictionary with all of its files."
                )
        return [file_digest(self.folder / name) for name in names]

    def _layer(self, hook: str) -> int:
        """The layer that a hook reads. Layer l is the input of block l, and so the output of block l - 1."""
        if found := _BLOCK_INPUT_HOOK.fullmatch(hook):
            return int(found[1])
        if found := _BLOCK_OUTPUT_HOOK.fullmatch(hook):
            return int(found[1] or found[2]) + 1
        raise BadInput(
            f"{self.folder.name} is a dictionary of {hook!r}, and trimtab takes those of the residual stream."
        )

    def _contents(self) -> tuple[Record, dict[str, np.ndarray]]:
        """The configuration and the weights, under SAELens's names."""
        if path := self._gemma_scope_weights:
            return gemma_scope.saelens_config(self.folder), gemma_scope.saelens_weights(_read_arrays(path))
        config = json.loads((self.folder / _CONFIG).read_bytes())
        metadata = config.get("metadata") or {}
        return config | metadata, _read_arrays(self.folder / _WEIGHTS)

    def _read(self) -> tuple[Dictionary, DictionaryInfo]:
        config, weights = self._contents()
        architecture = config.get("architecture", "standard")
        normalises = config.get("normalize_activations") not in (None, False, "none")
        if architecture not in _ARCHITECTURES or normalises or "finetuning_scaling_factor" in weights:
            detail = " that normalises its input" if normalises else ""
            raise BadInput(
                f"{self.folder.name} is a {architecture} dictionary{detail}. trimtab takes "
                "standard, jumprelu, topk and gated ones, with any scaling folded into their weights."
            )
        dictionary = _in_one_form(architecture, config, weights)
        info = DictionaryInfo(
            layer=self._layer(config["hook_name"]),
            architecture=architecture,
            top_k=_top_k(architecture, config),
            size=len(dictionary.decoder),
            width=len(dictionary.encoder),
            trained_on=config.get("model_name"),
        )
        return dictionary, info
