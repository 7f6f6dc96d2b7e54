"""Reading and erasing at the modules of any torch network, against plain computations."""

import copy
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

from trimtab.backends.network_erasure import change_sizes, erasing, losses_under, losses_with_norms_held
from trimtab.core.edit import Step
from trimtab.core.errors import BadInput
from trimtab.stages.recorder import of_network

COUNT = 10


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def recorded(network, inputs, modules, correct_outputs=None):
    settings = {"correct_outputs": correct_outputs, "batch_size": 4, "shuffled_baseline": True}
    return of_network(network, inputs, COUNT, modules, **settings)


def convolutional():
    layers = {
        "conv": nn.Conv2d(1, 4, 3),
        "norm": nn.BatchNorm2d(4),
        "relu": nn.ReLU(inplace=True),
        "drop": nn.Dropout(),
    }
    return nn.Sequential(OrderedDict(**layers, flat=nn.Flatten(), head=nn.Linear(36, 3)))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 4)
        self.rnn = nn.GRU(4, 4, batch_first=True)

    def forward(self, input_ids, attention_mask):
        return {"hidden": None, "logits": self.rnn(self.embed(input_ids))[0][:, 0]}


def test_modules_are_read_as_in_evaluation_and_the_network_is_left_as_it_was():
    network, images, classes = convolutional(), torch.randn(COUNT, 1, 5, 5), torch.arange(COUNT) % 3
    network.norm.eval()
    weights, random_state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    recording = recorded(network, images, {"drop": "channel_mean", "norm": "flatten"}, classes)
    assert [module.training for module in network] == [True, False, True, True, True, True]
    assert not any(module._forward_hooks for module in network.modules())
    assert all(torch.equal(weights[name], value) for name, value in network.state_dict().items())
    assert torch.equal(random_state, torch.get_rng_state())

    network.eval().requires_grad_(False)
    images, classes = images[recording.examples.places], classes[recording.examples.places]
    assert np.allclose(recording.arrays["layer.0"], network[:2](images).flatten(1), atol=1e-6)
    assert np.allclose(recording.arrays["layer.1"], network[:4](images).mean(dim=(2, 3)), atol=1e-6)
    assert np.allclose(
        recording.arrays["loss"], nn.functional.cross_entropy(network(images), classes, reduction="none")
    )
    assert not np.allclose(recording.arrays["shuffled.0"], recording.arrays["layer.0"], atol=0.01)


@pytest.mark.parametrize("pooling", ["token_mean", "first_token", "last_token"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_never_read(pooling, side):
    network, ids = Reader().requires_grad_(False), torch.randint(20, (COUNT, 6))
    mask = torch.arange(6) <= torch.arange(COUNT)[:, None] % 6
    mask = mask.flip(1) if side == "left" else mask
    recording = recorded(network, {"input_ids": ids, "attention_mask": mask}, {"rnn": pooling})
    for vector, place in zip(recording.arrays["layer.0"], recording.examples.places, strict=True):
        states = network.rnn(network.embed(ids[place]))[0][mask[place]]
        expected = {"token_mean": states.mean(dim=0), "first_token": states[0], "last_token": states[-1]}
        assert np.allclose(vector, expected[pooling], atol=1e-5)
    assert "inputs" not in recording.arrays


def test_an_eraser_acts_at_every_position_and_its_size_is_that_of_its_change():
    network, images = convolutional().eval().requires_grad_(False), torch.randn(COUNT, 1, 5, 5)
    recording = recorded(network, images, {"conv": "channel_mean"})
    (layer,) = recording.description.layers
    step = Step.along(np.eye(4)[1], 0, alpha=1)
    original = network.conv(images)
    with erasing(network, layer, step):
        assert torch.equal(network.conv(images), original * torch.tensor([1, 0, 1, 1])[:, None, None])
    (size,) = change_sizes(recording.runnable, np.arange(COUNT), layer, [step])
    assert size == pytest.approx(original[:, 1].square().mean().sqrt().item(), rel=1e-5)


def test_an_eraser_changes_only_the_first_of_several_outputs():
    network = Reader().requires_grad_(False)
    inputs = {"input_ids": torch.randint(20, (COUNT, 6)), "attention_mask": torch.ones(COUNT, 6)}
    (layer,) = recorded(network, inputs, {"rnn": "token_mean"}).description.layers
    with erasing(network, layer, Step.along(np.eye(4)[0], 0, alpha=1)):
        states, last = network.rnn(network.embed(inputs["input_ids"]))
    assert not states[..., 0].any()
    assert last[..., 0].all()


@pytest.mark.parametrize("norm", [nn.RMSNorm(4), nn.LayerNorm(4), nn.GroupNorm(1, 4)], ids=lambda norm: str(norm)[:3])
def test_with_the_norms_held_only_a_direction_that_weights_read_changes_the_loss(norm):
    network = nn.Sequential(nn.Identity(), norm, nn.Linear(4, 1, bias=False)).requires_grad_(False)
    network[2].weight[:] = torch.tensor([0, 0, 1, -1])
    for parameter in norm.parameters():
        parameter[:] = torch.tensor([0.5, 0.5, 2, 2])
    features = torch.randn(COUNT, 4) * torch.tensor([10, 1, 1, 1])
    recording = recorded(network, features, "0", correct_outputs=network(features))
    arguments = recording.runnable, np.arange(COUNT), *recording.description.layers
    unread, read = (Step.along(np.eye(4)[axis], 0, alpha=1) for axis in (0, 2))
    assert losses_under(*arguments, unread).mean() > 0.1
    assert losses_with_norms_held(*arguments, unread).max() < 1e-8
    assert losses_with_norms_held(*arguments, read).mean() > 0.01


def with_a_shared_module():
    relu = nn.ReLU()
    return nn.Sequential(relu, nn.Linear(4, 4), relu)


def with_an_idle_module():
    network = nn.Linear(4, 2)
    network.idle = nn.ReLU()
    return network


@pytest.mark.parametrize(
    ("network", "modules", "correct_outputs", "message"),
    [
        (with_an_idle_module(), "idel", None, "Did you mean 'idle'"),
        (with_an_idle_module(), "idle", None, "does not run 'idle'"),
        (with_an_idle_module(), {"": "mean"}, None, "no pooling called 'mean'"),
        (with_an_idle_module(), {"": "channel_mean"}, None, r"gives the shape \(4, 2\)"),
        (with_an_idle_module(), "", np.arange(COUNT), "does not fit `correct_outputs`"),
        (with_an_idle_module(), "", np.zeros((COUNT, 3)), "does not fit `correct_outputs`"),
        (with_a_shared_module(), "0", None, "runs more than once"),
        (nn.Sequential(nn.Flatten(0)), "0", None, r"gives the shape \(16,\) for 4 examples"),
        (np.zeros(3), "0", None, "must be a torch module"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(network, modules, correct_outputs, message):
    with pytest.raises(BadInput, match=message):
        recorded(network, torch.randn(COUNT, 4), modules, correct_outputs)
