"""Give a model a LoRA adapter to train, and write that adapter as the folder that peft loads."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from trimtab.core.errors import BadInput
from trimtab.model.adapter_files import WEIGHTS
from trimtab.model.adapters import adapted, import_peft
from trimtab.model.families import Family
from trimtab.model.layout import Layout
from trimtab.model.loading import seeded
from trimtab.model.model_files import ADAPTER_CONFIG, ADAPTER_PREFIX
from trimtab.model.source import ModelSource
from trimtab.train.spec import Lora


def _linear_layers(layout: Layout) -> list[str]:
    """The names of the linear layers in the text model's blocks.

    A model with experts gets only those of attention, since peft would take an MLP's names for those of the experts.
    """
    family = layout.family
    blocks = layout.blocks.named_modules(prefix=f"{family.decoder}.{family.blocks}")
    linear = [name for name, module in blocks if isinstance(module, torch.nn.Linear | Conv1D)]
    return [name for name in linear if not (family.experts_axis and f".{family.mlp}." in name)]


def with_new_lora(model: Any, settings: Lora, seed: int, family: Family | None = None) -> Any:
    """peft's wrapper around the model, with an adapter that changes nothing yet."""
    peft = import_peft()
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha or 2 * settings.rank,
        target_modules=list(settings.modules or _linear_layers(Layout(model, family))),
    )
    is_empty = model.device.type == "meta"
    try:
        with seeded(torch.device("cpu") if is_empty else model.device, seed), warnings.catch_warnings(action="ignore"):
            wrapper = peft.get_peft_model(model, config, low_cpu_mem_usage=is_empty)
    except ValueError as error:
        raise BadInput(f"A LoRA cannot be put on `training.modules`: {str(error).splitlines()[0]}") from error
    for name in settings.modules or ():  # peft passes over a misspelt name, as long as another one matches.
        if not any(f".{target}".endswith(f".{name}") for target in _targets(wrapper)):
            raise BadInput(f"The model has no matrix called {name!r}. Correct `training.modules`.")
    return wrapper


def _targets(wrapper: Any) -> list[str]:
    return [*wrapper.base_model.targeted_module_names, *wrapper.base_model.targeted_parameter_names]


def with_trainable_lora(model: Any, source: ModelSource, settings: Lora, seed: int) -> Any:
    """The source's own adapter if it has one, so that it is trained further, and otherwise a new one."""
    if any(parameter.is_meta for parameter in model.parameters()):
        raise BadInput(
            "Some of the model's weights are offloaded, so it cannot be trained. Give `model.device_map` devices that "
            "hold all of it, or make it smaller with `model.quantise`."
        )
    if source.adapter_folder is None:
        return with_new_lora(model, settings, seed, source.family)
    with seeded(model.device, seed):
        return adapted(model, source, trainable=True)


def trainable_tensors(wrapper: Any) -> dict[str, Tensor]:
    """The adapter's parameters. From here on, the model must run under autocast if it is in half precision."""
    for module in wrapper.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False  # peft would keep a float32 copy of the input of every matrix.
    return {name: parameter for name, parameter in wrapper.named_parameters() if parameter.requires_grad}


def save_adapter(wrapper: Any, source: ModelSource, folder: Path) -> None:
    """The same weights give the same bytes. peft's own method writes sets in an order that differs between runs."""
    weights = import_peft().get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    save_file(
        {name: one.detach().cpu().contiguous() for name, one in weights.items()}, folder / WEIGHTS, {"format": "pt"}
    )
    about_base = {"base_model_name_or_path": source.spec.id, "revision": source.revision, "inference_mode": True}
    config = wrapper.active_peft_config.to_dict() | about_base
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True, default=sorted), encoding="utf-8")

    earlier = [name.removeprefix(ADAPTER_PREFIX) for name in source.files if name.startswith(ADAPTER_PREFIX)]
    for name in earlier:  # An adapter that came with a tokenizer keeps it.
        if source.adapter_folder and name not in (WEIGHTS, ADAPTER_CONFIG) and "/" not in name:
            shutil.copyfile(source.adapter_folder / name, folder / name)
