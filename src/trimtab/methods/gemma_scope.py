"""Read Google's Gemma Scope dictionaries, and describe them as SAELens would."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.errors import BadInput

ARCHIVE = "params.npz"
"""The only file of a Gemma Scope dictionary."""
TENSORS = "params.safetensors"
"""The weights of a Gemma Scope 2 dictionary, which has a configuration beside them."""
CONFIG = "config.json"

_IN_PATH = re.compile(r".*gemma-scope-\w+-(?:pt|it)-(?P<site>[a-z]+)\b.*/layer_(?P<block>\d+)/")
_SAELENS_NAMES = {"w_enc": "W_enc", "w_dec": "W_dec"}


def hook_in_path(folder: Path) -> str:
    """Where a dictionary with no configuration reads the model. Only the names of its folders tell."""
    found = _IN_PATH.match(f"{folder.resolve().as_posix()}/")
    if not found:
        raise BadInput(
            f"{folder} holds a Gemma Scope dictionary, whose file does not say where it reads the model. Keep it under "
            "the folders that it was published in, such as gemma-scope-2b-pt-res/layer_12/width_16k/average_l0_82. Or, "
            f'if it is of the residual stream, put a {CONFIG} beside it with {{"hf_hook_point_in": '
            '"model.layers.12.output"} and its own layer\'s number. Or convert it with SAELens: '
            "`SAE.from_pretrained(release, sae_id).save_model(folder)`."
        )
    site = "resid_post" if found["site"] == "res" else found["site"]
    return f"blocks.{found['block']}.hook_{site}"


def saelens_config(folder: Path) -> dict[str, Any]:
    """A dictionary's configuration, under SAELens's keys.

    Both releases are JumpReLU autoencoders that do not subtract the decoder's bias from their input.
    """
    shared = {"architecture": "jumprelu", "apply_b_dec_to_input": False}
    if not (folder / CONFIG).is_file():
        return shared | {"hook_name": hook_in_path(folder)}
    own = json.loads((folder / CONFIG).read_bytes())
    kind = own.get("type", "sae")
    architecture = own.get("architecture", "jump_relu")
    if (kind, architecture) != ("sae", "jump_relu"):
        raise BadInput(
            f"{folder / CONFIG} describes a {architecture} {kind}. Of Gemma Scope's dictionaries, trimtab takes the "
            "JumpReLU autoencoders of the residual stream, which are under resid_post."
        )
    hook = own["hf_hook_point_in"].removesuffix(".output")
    return shared | {"hook_name": hook, "model_name": own.get("model_name")}


def saelens_weights(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """A dictionary's weights, under SAELens's names."""
    renamed = {_SAELENS_NAMES.get(name, name): array for name, array in weights.items()}
    return {name: renamed[name] for name in ("W_enc", "W_dec", "b_enc", "b_dec", "threshold")}
