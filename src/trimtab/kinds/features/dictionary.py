"""A study's dictionary, as an artifact."""

from functools import cached_property
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from trimtab.core.artifact import Artifact
from trimtab.core.errors import BadInput
from trimtab.methods.dictionary import Dictionary, DictionaryInfo, SavedDictionary
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_FILE = "dictionary.safetensors"


class StoredDictionary(Artifact):
    """A copy of a dictionary, in the one form that serves for every architecture."""

    result: DictionaryInfo

    @cached_property
    def weights(self) -> Dictionary:
        return Dictionary(**load_file(self.folder / _FILE))


@stage(StoredDictionary, role="prepare", name="dictionary")
def store_dictionary(ctx: StageContext, folder: Path, saved: SavedDictionary) -> DictionaryInfo:
    """Copy a dictionary from the user's folder to the store."""
    weights, info = saved.read()
    arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in vars(weights).items()}
    save_file(arrays, folder / _FILE)
    return info


def require_same_model(dictionary: StoredDictionary, model: Model) -> None:
    """Refuse a dictionary whose width or layer the model does not have."""
    info = dictionary.result
    if info.width != model.width or info.layer > model.depth:
        raise BadInput(
            f"The dictionary is for another model: it reads a width of {info.width} at layer {info.layer}, "
            f"and this model is {model.width} wide and has layers 0 to {model.depth}."
        )
