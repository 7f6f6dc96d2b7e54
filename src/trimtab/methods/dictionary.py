"""A sparse autoencoder that SAELens saved, or one of Gemma Scope's."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
from jaxtyping import Float
from safetensors import SafetensorError

from trimtab.core.errors import BadInput
from trimtab.core.hashing import file_digest
from trimtab.methods import gemma_scope

_CONFIG, _WEIGHTS = "cfg.json", "sae_weights.safetensors"
_ENTERING = re.compile(r"blocks\.(\d+)\.hook_(?:resid_pre|in)")
_LEAVING = re.compile(r"blocks\.(\d+)\.hook_(?:resid_post|out)|[\w.]*\b(?:layers|h)\.(\d+)")


@dataclass(frozen=True)
class Dictionary:
    """Every architecture in one form: a feature is `h @ encoder + bias` where that passes its threshold, and else 0."""

    encoder: Float[np.ndarray, "width features"]
    bias: Float[np.ndarray, " features"]
    threshold: Float[np.ndarray, " features"]
    decoder: Float[np.ndarray, "features width"]

    def on(self, device: Any, most: int | None) -> Any:
        """The encoder, as a function of tensors. Only the `most` largest features count, if that is given."""
        import torch

        encoder, bias, threshold = (torch.tensor(x, device=device) for x in (self.encoder, self.bias, self.threshold))

        def encode(states: Any) -> Any:
            values = states @ encoder + bias
            active = values > threshold
            return values * (active & (values >= values.topk(most).values[..., -1:]) if most else active)

        return encode


def _arrays(path: Path) -> dict[str, np.ndarray]:
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as archive:
            return {name: archive[name].astype(np.float32) for name in archive}
    from safetensors.torch import load_file  # NumPy has no bfloat16.

    return {name: tensor.float().numpy() for name, tensor in load_file(path).items()}


@dataclass(frozen=True)
class Saved:
    """A dictionary's folder."""

    folder: Path

    @property
    def _gemma_scope_weights(self) -> Path | None:
        """None unless the folder is one of Gemma Scope's."""
        if (self.folder / _WEIGHTS).is_file():
            return None
        paths = (self.folder / gemma_scope.TENSORS, self.folder / gemma_scope.ARCHIVE)
        return next((path for path in paths if path.is_file()), None)

    def _digests(self, *names: str) -> list[str]:
        if missing := [name for name in names if not (self.folder / name).is_file()]:
            raise BadInput(
                f"{self.folder} has no {missing[0]}. Give a folder that SAELens saved a dictionary to, or the folder "
                "of one Gemma Scope dictionary with all of its files."
            )
        return [file_digest(self.folder / name) for name in names]

    @property
    def identity(self) -> list[str]:
        weights = self._gemma_scope_weights
        if weights is None:
            return self._digests(_CONFIG, _WEIGHTS)
        if weights.name == gemma_scope.ARCHIVE and not (self.folder / gemma_scope.CONFIG).is_file():
            return [gemma_scope.hook_in_path(self.folder), *self._digests(weights.name)]
        return self._digests(gemma_scope.CONFIG, weights.name)

    def _layer(self, hook: str) -> int:
        if found := _ENTERING.fullmatch(hook):
            return int(found[1])
        if found := _LEAVING.fullmatch(hook):
            return int(found[1] or found[2]) + 1
        raise BadInput(
            f"{self.folder.name} is a dictionary of {hook!r}, and trimtab takes those of the residual stream."
        )

    def _contents(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The configuration and the weights, under SAELens's names."""
        if weights := self._gemma_scope_weights:
            return gemma_scope.saelens_config(self.folder), gemma_scope.saelens_weights(_arrays(weights))
        config = json.loads((self.folder / _CONFIG).read_bytes())
        return config | (config.get("metadata") or {}), _arrays(self.folder / _WEIGHTS)

    def _read(self) -> tuple[Dictionary, dict[str, Any]]:
        config, held = self._contents()
        kind, encoder, decoder = config.get("architecture", "standard"), held["W_enc"], held["W_dec"]
        most = config.get("k") if kind == "topk" else (config.get("activation_fn_kwargs") or {}).get("k")
        scaled = config.get("normalize_activations") not in (None, False, "none")
        if kind not in ("standard", "jumprelu", "topk", "gated") or scaled or "finetuning_scaling_factor" in held:
            raise BadInput(
                f"{self.folder.name} is a {kind} dictionary{' that normalises its input' * scaled}. trimtab takes "
                "standard, jumprelu, topk and gated ones, with any scaling folded into their weights."
            )
        if kind == "gated":
            gain = np.exp(held["r_mag"])
            encoder, bias, threshold = encoder * gain, held["b_mag"], held["b_mag"] - gain * held["b_gate"]
        else:
            bias, threshold = held["b_enc"], held.get("threshold", 0 * held["b_enc"])
        if config.get("rescale_acts_by_decoder_norm"):
            lengths = np.linalg.norm(decoder, axis=1).clip(min=1e-12)
            encoder, bias, decoder = encoder * lengths, bias * lengths, decoder / lengths[:, None]
        bias = bias - held["b_dec"] @ encoder * config.get("apply_b_dec_to_input", True)
        if (config.get("model_from_pretrained_kwargs") or {}).get("center_writing_weights"):
            encoder = encoder - encoder.mean(axis=0)  # Its stream had its mean over coordinates taken out.
        about = {"layer": self._layer(config["hook_name"]), "architecture": kind, "most": most}
        made = Dictionary(encoder, bias, threshold.clip(min=0), decoder)
        return made, about | {"size": len(decoder), "width": len(encoder), "trained_on": config.get("model_name")}

    def read(self) -> tuple[Dictionary, dict[str, Any]]:
        """The dictionary, and the facts about it."""
        try:
            return self._read()
        except (KeyError, ValueError, TypeError, AttributeError, EOFError, SafetensorError, BadZipFile) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise BadInput(
                f"{self.folder.name} is not a dictionary as SAELens or Gemma Scope saves them: {cause}."
            ) from error
