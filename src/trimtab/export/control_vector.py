"""llama.cpp's control vectors. Its `direction.N` is added to the output of block N, which is our layer N + 1."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trimtab.core.edit import Edit, Step
from trimtab.core.errors import BadInput
from trimtab.core.files import FORMAT, Record, decoded
from trimtab.export.base import EXPORTERS, READS_THE_STREAM, ExportRequest, Reloaded, is_a_learned_map, not_everywhere
from trimtab.export.runtimes import CONTROL_VECTOR, Requirement, Runtime
from trimtab.model.source import ModelSource


def read_control_vector(path: Path) -> dict[int, np.ndarray]:
    """The file's vectors, by our layers. Other tools write a `direction.0`, which llama.cpp itself does not take."""
    import gguf

    try:
        tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}
        found = {int(name.removeprefix("direction.")) + 1: data for name, data in tensors.items()}
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        raise BadInput(f"{path.name} is not a GGUF control vector, with tensors such as direction.1.") from error
    if any(data.dtype.kind != "f" or layer < 1 for layer, data in found.items()):
        raise BadInput(f"{path.name} must hold tensors of floating-point numbers, from direction.0 up.")
    return {layer: np.array(data, np.float32) for layer, data in sorted(found.items())}


def control_vector_header(path: Path) -> Record:
    """What trimtab wrote about a control vector. It is empty for anyone else's."""
    import gguf

    field = gguf.GGUFReader(path).get_field("trimtab")
    return decoded(field.parts[-1].tobytes(), path) if field else {}


@EXPORTERS.register("gguf")
class ControlVector:
    """Writes vectors to add as a GGUF file."""

    file: str | None = "control_vector.gguf"
    runtimes: tuple[Runtime, ...] = ("llama.cpp",)

    def obstacle(self, edit: Edit, source: ModelSource) -> str | None:
        if is_a_learned_map(edit):
            return READS_THE_STREAM
        if not all(step.alpha == 0 and step.site == "residual" for step in edit.steps):
            return "a control vector can only add to the residual stream"
        if any(step.layer < 2 for step in edit.steps):
            return "llama.cpp cannot add before layer 2"
        return not_everywhere(edit)

    def requirements(self, edit: Edit, source: ModelSource, chosen: Runtime | None) -> list[Requirement]:
        """A few of llama.cpp's families ignore a control vector, so for an unlisted one the user must ask."""
        return [] if chosen else [CONTROL_VECTOR]

    def write(self, folder: Path, request: ExportRequest) -> None:
        import gguf

        vectors: dict[int, Any] = {}
        for step in request.edit.steps:
            vectors[step.layer] = vectors.get(step.layer, 0) + step.beta @ step.write
        writer = gguf.GGUFWriter(folder / str(self.file), "controlvector")
        writer.add_string("controlvector.model_hint", request.source.config["model_type"])
        writer.add_uint32("controlvector.layer_count", len(vectors))
        writer.add_string("trimtab", json.dumps({"format": FORMAT, **request.header}))
        for layer, vector in sorted(vectors.items()):
            writer.add_tensor(f"direction.{layer - 1}", vector)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def reloaded(self, folder: Path, source: ModelSource) -> Reloaded:
        from trimtab.model.hooks import applied
        from trimtab.model.layout import Layout
        from trimtab.model.loading import load_weights

        vectors = read_control_vector(folder / str(self.file))
        edit = Edit(tuple(Step.along(vector, layer, beta=1) for layer, vector in vectors.items()))
        return partial(applied, Layout(load_weights(source), source.family), edit)
