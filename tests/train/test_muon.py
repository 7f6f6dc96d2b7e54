from functools import partial

import pytest
import torch

from trimtab.train.checkpoint import Checkpoint
from trimtab.train.loop import Loss, train
from trimtab.train.muon import Muon
from trimtab.train.spec import Optimisation


def start():
    torch.manual_seed(0)
    return torch.randn(12, 5).requires_grad_(), torch.randn(5).requires_grad_()


def loss_of(matrix, bias):
    return (matrix.sin() + bias).square().sum()


def test_matrices_move_as_under_torchs_muon_and_the_rest_as_under_adamw():
    settings = {"lr": 0.05, "weight_decay": 0.1}
    ours, theirs = start(), start()
    optimisers = [
        Muon(ours, matrices=ours[:1], dtype=torch.float32, **settings),
        torch.optim.Muon(theirs[:1], adjust_lr_fn="match_rms_adamw", **settings),
        torch.optim.AdamW(theirs[1:], **settings),
    ]
    for _ in range(5):
        (loss_of(*ours) + loss_of(*theirs)).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()
    for own, other, first in zip(ours, theirs, start(), strict=True):
        assert (own - other).norm() < 0.05 * (other - first).norm()


def test_a_run_that_goes_on_from_a_checkpoint_ends_as_if_it_had_never_stopped(tmp_path):
    def run(checkpoint=None, stops_at=None):
        matrix, bias = start()

        def objective(_, position):
            if position.step == stops_at:
                raise KeyboardInterrupt
            yield Loss(loss_of(matrix, bias))

        muon = partial(Muon, matrices=[matrix], dtype=torch.float32)
        tensors = {"matrix": matrix, "bias": bias}
        train(tensors, range(6), objective, Optimisation(rate=0.05), checkpoint=checkpoint, optimiser_of=muon)
        return matrix

    checkpoint = Checkpoint(tmp_path / "state.safetensors", every_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint, stops_at=3)
    assert torch.equal(run(checkpoint, stops_at=0), run())
