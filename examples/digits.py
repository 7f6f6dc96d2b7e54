"""Probe an image classifier by depth (after Alain and Bengio 2016), and erase the digit where it is read best.

Run it with `python examples/digits.py`. The images are scikit-learn's copy of Alpaydin and Kaynak's handwritten digits.
"""

from collections import OrderedDict
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

import trimtab

BLOCKS = [f"block{number}" for number in range(1, 5)]
TRAINING_IMAGES = 700


def trained_classifier(images: Tensor, digits: Tensor) -> nn.Module:
    torch.manual_seed(0)
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for name in BLOCKS:
        channels = 24 if layers else 1
        layers[name] = nn.Sequential(nn.Conv2d(channels, 24, 3, padding=1), nn.BatchNorm2d(24), nn.ReLU())
    layers["head"] = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 10))
    network = nn.Sequential(layers)
    optimiser = torch.optim.Adam(network.parameters(), lr=0.005)
    for _ in range(12):
        for batch in torch.randperm(len(images)).split(50):
            optimiser.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), digits[batch]).backward()
            optimiser.step()
    return network


def probe_by_depth() -> dict[str, Any]:
    data = load_digits()
    images = torch.tensor(data.images / 16, dtype=torch.float32).unsqueeze(1)
    digits = torch.tensor(data.target)
    network = trained_classifier(images[:TRAINING_IMAGES], digits[:TRAINING_IMAGES])

    # The probes get only images that the network was not trained on.
    images, digits = images[TRAINING_IMAGES:], digits[TRAINING_IMAGES:]
    modules = dict.fromkeys(BLOCKS, "channel_mean")
    return trimtab.probe_network(network, images, digits, modules, name="digits", erase={}, correct_outputs=digits)


if __name__ == "__main__":
    result = probe_by_depth()
    for layer in result["probe"]["layers"]:
        print(f"{layer['name']}: {layer['select_accuracy']:.2f}")
    print(result["verdict"], result["report"])
