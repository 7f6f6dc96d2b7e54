"""Edits as a torch module: converted both ways, trained, and captured in a graph."""

from dataclasses import replace

import pytest
import tiny
import torch
from edits import EDITS, OBLIQUE, ablate, add, unit

from trimtab.core.edit import ORIGINAL, Edit, FeatureStep, Gate, Step
from trimtab.core.errors import BadInput
from trimtab.model.interventions import BatchIndex, Interventions
from trimtab.model.layout import Layout

FEATURE = Edit((FeatureStep(**vars(Step.along(unit(2), 1, alpha=1, beta=2)), threshold=0.3),))
GATED = replace(add(1, 6), gate=Gate(3, unit(5), 0.5))
EVERY_KIND = [*EDITS, FEATURE, GATED]


@pytest.fixture(scope="module")
def layout():
    return Layout(tiny.model())


def batch_for(edits, device="cpu"):
    """A random stream with one row for each edit, and its index. The last two of five tokens are a reply."""
    stream = torch.randn(len(edits), 5, tiny.WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    positions = torch.arange(5, device=device).expand(len(edits), -1)
    return stream, BatchIndex(positions, positions >= 3, torch.arange(len(edits), device=device))


def identities(edits):
    return [edit.identity for edit in edits]


@pytest.mark.parametrize("family", ["llama", "olmo2"])  # OLMo's norms change an ablation's vectors in the module.
def test_edits_come_back_with_their_identities(family):
    module = Interventions.from_edits(EVERY_KIND, Layout(tiny.model(family)))
    assert identities(module.to_edits()) == identities(EVERY_KIND)
    assert not list(module.parameters())


def test_training_lowers_a_loss_and_gives_edits_that_do_what_the_module_does(layout):
    edits = [add(1, 2, "reply"), ORIGINAL, Edit((OBLIQUE, Step.along(unit(6), 1, beta=1))), GATED]
    before = identities(edits)
    module = Interventions.from_edits(edits, layout, trainable=True)
    assert identities(module.to_edits()) == before
    stream, batch = batch_for(edits)
    optimiser = torch.optim.Adam(module.parameters(), lr=0.01)
    losses = []
    for _ in range(5):
        optimiser.zero_grad()
        loss = layout.unembed(module(1, stream, batch)).log_softmax(-1)[..., 40].neg().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    assert all(parameter.grad.any() for parameter in module.parameters())
    assert losses[-1] < losses[0] - 0.1

    trained = module.to_edits()
    torch.testing.assert_close(Interventions.from_edits(trained, layout)(1, stream, batch), module(1, stream, batch))
    assert [after == was for after, was in zip(identities(trained), before, strict=True)] == [False, True, False, False]
    assert (trained[0].steps[0].adds, trained[0].steps[0].scope, trained[3].gate) == (True, "reply", GATED.gate)
    assert edits[0].steps[0].write.tobytes() == unit(0).tobytes()


@pytest.mark.parametrize("edit", [ablate(1), FEATURE])
def test_a_step_that_training_would_make_invalid_is_refused(layout, edit):
    with pytest.raises(BadInput, match="cannot be trained"):
        Interventions.from_edits([edit], layout, trainable=True)


@pytest.mark.not_simulated
def test_the_forward_pass_is_one_graph_that_reads_no_values(layout):
    module = Interventions.from_edits(EVERY_KIND, layout)
    stream, batch = batch_for(EVERY_KIND)
    with torch.no_grad():
        expected = module(1, stream, batch)
        assert torch.equal(torch.compile(module, fullgraph=True, backend="eager")(1, stream, batch), expected)
    assert not torch.equal(expected, stream)
    assert module.to("meta")(1, *batch_for(EVERY_KIND, "meta")).shape == stream.shape
