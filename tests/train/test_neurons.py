"""Training chosen neurons changes their weights and no others."""

import adapters
import engines
import pytest
import tiny
import torch

from trimtab.model.layout import Layout
from trimtab.model.tokens import Tokens
from trimtab.train.forward import TrainableModel
from trimtab.train.loop import train
from trimtab.train.lora import trainable_tensors
from trimtab.train.neurons import with_trainable_neurons
from trimtab.train.objectives import ReplyLoss
from trimtab.train.spec import Optimisation

NEURONS = [(0, 3), (0, 17), (2, 5)]
BATCH = [Tokens((7, 9, 11, 30, 31, 8), 2), Tokens((12, 40, 41, 13), 1)]


def parts_that_changed(before, after, neurons):
    """The indices along whichever axis counts neurons. A fused matrix has two rows for each."""
    changed = before != after
    axis = next(axis for axis, size in enumerate(changed.shape) if size in (neurons, 2 * neurons))
    return set(changed.any(1 - axis).nonzero()[:, 0].tolist()), changed.shape[axis] // neurons


@pytest.mark.parametrize("family", ["llama", "gpt2", "phi3"])
def test_no_other_weight_changes_even_under_weight_decay(family, tmp_path):
    folder = tiny.save(tmp_path / "model", tiny.model(family))
    model = engines.on_device(adapters.loaded(folder))
    wrapper = with_trainable_neurons(model, NEURONS)
    train(trainable_tensors(wrapper), [BATCH] * 3, ReplyLoss(TrainableModel(model)), Optimisation(weight_decay=0.5))
    wrapper.save_pretrained(tmp_path / "adapter")

    base, merged = adapters.loaded(folder), adapters.with_peft(folder, tmp_path / "adapter").merge_and_unload()
    layout, changed_matrices = Layout(base), 0
    neurons = len(layout.neuron_writes(0))
    for (name, before), after in zip(base.named_parameters(), merged.parameters(), strict=True):
        chosen = [index for block, index in NEURONS if f".{block}.mlp." in name and before.ndim == 2]
        if not chosen:
            assert torch.equal(before, after), name
            continue
        changed, halves = parts_that_changed(before, after, neurons)
        assert changed == {index + half * neurons for index in chosen for half in range(halves)}, name
        changed_matrices += 1
    assert changed_matrices == (6 if family == "llama" else 4)
