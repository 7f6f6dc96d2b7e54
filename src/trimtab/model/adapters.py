"""Put a LoRA adapter on a model through peft. The adapter stays unmerged, so the base model's weights do not change."""

import warnings
from pathlib import Path
from types import ModuleType
from typing import Any

from safetensors import SafetensorError, safe_open

from trimtab.core.errors import BadInput, needs
from trimtab.model.adapter_files import WEIGHTS
from trimtab.model.quantised import import_bitsandbytes
from trimtab.model.source import ModelSource

_PEFT_PREFIX = "base_model.model."


def import_peft() -> ModuleType:
    needs("peft", "lora", "A LoRA adapter")
    import_bitsandbytes()  # Before peft does.
    import peft

    return peft


def _stored_shapes(source: ModelSource, folder: Path) -> dict[str, tuple[int, ...]]:
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except SafetensorError as error:
        raise BadInput(f"The {WEIGHTS} of the adapter {source.spec.adapter!r} is damaged: {error}.") from error


def _for_another_model(source: ModelSource, cause: str) -> BadInput:
    return BadInput(
        f"The adapter {source.spec.adapter!r} does not fit the model {source.spec.id!r}: {cause}. "
        "Give the base model that it was trained on."
    )


def require_fitting_adapter(empty_model: Any, source: ModelSource) -> None:
    """Refuse an adapter whose tensors are not those that this model takes. peft would pass over some with a warning.

    `empty_model` has shapes and no weights, and gets the adapter's layers.
    """
    assert source.adapter_folder
    peft = import_peft()
    stored = _stored_shapes(source, source.adapter_folder)
    try:
        with warnings.catch_warnings(action="ignore"):
            config = peft.LoraConfig.from_pretrained(str(source.adapter_folder))
            config.init_lora_weights = False  # Some ways to initialise read the base model's weights.
            adapted = peft.get_peft_model(empty_model, config, low_cpu_mem_usage=True)
    except (ValueError, TypeError) as error:
        raise _for_another_model(source, str(error).rstrip(".")) from error
    needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    for name in needed.keys() - stored.keys():
        raise _for_another_model(source, f"it lacks {name.removeprefix(_PEFT_PREFIX)}")
    known = adapted.state_dict() | needed
    for name, shape in stored.items():
        short_name = name.removeprefix(_PEFT_PREFIX)
        if name not in known:
            raise _for_another_model(source, f"the model has no place for its {short_name}")
        if tuple(known[name].shape) != shape:
            wanted = list(known[name].shape)
            raise _for_another_model(source, f"its {short_name} has the shape {list(shape)} in place of {wanted}")


def _own_what_is_overwritten(model: Any, stored_names: set[str]) -> None:
    """An adapter may store whole embeddings or biases. peft writes those in place, and other models may share them."""
    overwritten = {name.removeprefix(_PEFT_PREFIX).replace(".base_layer", "") for name in stored_names}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in overwritten:
            parameter.data = parameter.data.clone()


def adapted(model: Any, source: ModelSource, *, trainable: bool = False) -> Any:
    """peft's wrapper around the model, whose modules it replaces. `require_fitting_adapter` must have passed."""
    assert source.adapter_folder
    _own_what_is_overwritten(model, set(_stored_shapes(source, source.adapter_folder)))
    with warnings.catch_warnings(action="ignore"):  # Its warnings are about training and merging.
        load = import_peft().PeftModel.from_pretrained
        return load(model, str(source.adapter_folder), is_trainable=trainable, torch_device="cpu")
