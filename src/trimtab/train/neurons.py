"""Train chosen MLP neurons and no other weight, in the form of a LoRA adapter that peft loads.

A neuron has a row in each matrix that it reads through, and a column in the one that it writes through. One of the two
LoRA matrices is fixed so that it picks those out, and the other holds their change.
"""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.pytorch_utils import Conv1D

from trimtab.core.errors import BadInput
from trimtab.model.adapters import import_peft
from trimtab.model.families import Family
from trimtab.model.layout import Layout
from trimtab.model.loading import seeded

Neurons = Sequence[tuple[int, int]]
"""The block and the index of each."""


class _Selection(NamedTuple):
    indices: list[int]
    of_inputs: bool
    """True for the matrix that the neurons write through, whose inputs they are."""


def _sizes(matrix: Any) -> tuple[int, int]:
    """The numbers of inputs and outputs."""
    return (matrix.nx, matrix.nf) if isinstance(matrix, Conv1D) else (matrix.in_features, matrix.out_features)


def _selections(layout: Layout, block: int, indices: list[int]) -> dict[str, _Selection]:
    """By the name of each of a block's MLP matrices within the decoder, what these neurons have of it."""
    writer_name, writer = layout.in_block(block, layout.family.mlp_out)
    mlp_name, mlp = layout.in_block(block, layout.family.mlp)
    neurons, _ = _sizes(writer)
    selections = {writer_name: _Selection(indices, of_inputs=True)}
    for name, matrix in mlp.named_modules(prefix=mlp_name):
        if isinstance(matrix, torch.nn.Linear | Conv1D) and matrix is not writer:
            _, outputs = _sizes(matrix)
            if outputs % neurons:
                raise BadInput(f"The rows of {name} are not the model's neurons, so these cannot be trained alone.")
            # Some models keep the gate's rows and the others in one matrix, one half after the other.
            rows = [start + index for start in range(0, outputs, neurons) for index in indices]
            selections[name] = _Selection(rows, of_inputs=False)
    return selections


@torch.no_grad()
def _fix_selection(layer: Any, selection: _Selection) -> None:
    reading, writing = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    reading.zero_()
    writing.zero_()
    ranks = list(range(len(selection.indices)))
    if selection.of_inputs:
        reading.requires_grad_(False)[ranks, selection.indices] = 1
    else:
        writing.requires_grad_(False)[selection.indices, ranks] = 1


def with_trainable_neurons(model: Any, neurons: Neurons, family: Family | None = None) -> Any:
    """peft's wrapper around the model, with an adapter that changes nothing yet and can change only these neurons."""
    layout = Layout(model, family)
    by_block = defaultdict(list)
    for block, index in sorted(neurons):
        by_block[block].append(index)
    selections = {
        f"{layout.family.decoder}.{name}": selection
        for block, indices in by_block.items()
        for name, selection in _selections(layout, block, indices).items()
    }
    ranks = {name: len(selection.indices) for name, selection in selections.items()}
    peft = import_peft()
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=list(ranks), rank_pattern=ranks, alpha_pattern=ranks)
    with seeded(model.device, 0), warnings.catch_warnings(action="ignore"):
        wrapper = peft.get_peft_model(model, config)
    for name, selection in selections.items():
        _fix_selection(model.get_submodule(name), selection)
    return wrapper
