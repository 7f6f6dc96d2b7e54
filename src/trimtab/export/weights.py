"""Put an edit into a model's weights, so that the model does by itself what the edit did."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from trimtab.core.edit import Edit, Step
from trimtab.model.layout import Layout


def writers(layout: Layout, step: Step) -> Iterator[tuple[str, int]]:
    """The parameters that write to a step's place, by name within the decoder, each with its axis of the stream."""
    family = layout.family
    if step.site == "residual":
        yield from ((f"{name}.weight", 1) for name in family.embeddings)
    elif step.site == "mlp" and family.experts_axis:
        yield from layout.expert_writers(step.layer)
    else:
        candidates = (family.mlp_out,) if step.site == "mlp" else family.attention_out
        name, module = layout.in_block(step.layer, *candidates)
        axis = 0 if isinstance(module, torch.nn.Linear) else 1  # GPT-2 stores its matrices transposed.
        yield f"{name}.weight", axis
        if module.bias is not None:
            yield f"{name}.bias", 0


def removed(weight: Tensor, axis: int, step: Step) -> tuple[Tensor, Tensor]:
    """What a projection takes from a parameter, as two factors. The second's last axis is the stream's."""
    read, write = torch.tensor(step.read), torch.tensor(step.write)
    return step.alpha * weight.float().movedim(axis, -1) @ read.T, write


def settings_of(layout: Layout) -> dict[str, bool]:
    """The settings of a model's configuration that `bake` may change."""
    settings = {name: bool(getattr(layout.config, name)) for name in layout.family.biases.values() if name}
    tied = any(getattr(config, "tie_word_embeddings", False) for config in (layout.model.config, layout.config))
    return settings | {"tie_word_embeddings": tied}


def _untie(layout: Layout) -> None:
    """Give the output head a matrix of its own, so that editing the embedding leaves the head as it was."""
    head = layout.model.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
    layout.model.config.tie_word_embeddings = layout.config.tie_word_embeddings = False


def _switch_on(layout: Layout, setting: str | None) -> None:
    """Give the model the biases, all zero, that it would have with a setting on."""
    if setting and not getattr(layout.config, setting):
        setattr(layout.config, setting, True)
        with torch.device("meta"):
            wanted = dict(type(layout.decoder)(copy.deepcopy(layout.config)).named_parameters())
        for name in wanted.keys() - dict(layout.decoder.named_parameters()).keys():
            module = layout.decoder.get_submodule(name.removesuffix(".bias"))
            module.bias = torch.nn.Parameter(module.weight.new_zeros(wanted[name].shape), requires_grad=False)


def _add(layout: Layout, step: Step) -> None:
    """Add a step's vector through a bias. The experts' biases serve too, since the experts' shares sum to 1."""
    vector = torch.tensor(step.beta @ step.write)
    if step.site == "heads":  # The vector passes through the attention's output matrix, into that matrix's bias.
        _switch_on(layout, layout.family.biases["heads"])
        (matrix, axis), (bias, _) = writers(layout, Step.along(step.write, step.layer, site="attention"))
        vector = vector @ layout.decoder.get_parameter(matrix).float().movedim(axis, -1)
    else:  # The last bias before a layer is that of the previous block's MLP.
        _switch_on(layout, layout.family.biases["residual"])
        _, (bias, _) = writers(layout, Step.along(step.write, step.layer - 1, site="mlp"))
        vector = vector / layout.residual_multiplier
    layout.decoder.get_parameter(bias).add_(vector)


@torch.no_grad()
def bake(layout: Layout, edit: Edit) -> None:
    """Change a model's weights in place. The edit must be one to which `Checkpoint.obstacle` finds no obstacle."""
    for step in map(layout.localised, edit.steps):
        if step.adds:
            _add(layout, step)
            continue
        if step.site == "residual":
            _untie(layout)
        for name, axis in writers(layout, step):
            weight = layout.decoder.get_parameter(name)
            amounts, write = removed(weight, axis, step)
            weight.copy_(weight.float() - (amounts @ write).movedim(-1, axis))
