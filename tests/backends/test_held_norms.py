"""With its norms held, a model feels an edit only through what its weights read."""

import numpy as np
import pytest
import tiny
import torch
from edits import SEQUENCES, unit
from engines import engine_of

from trimtab.backends.exact.held_norms import change_with_norms_held
from trimtab.backends.exact.scoring import logprobs
from trimtab.core.edit import ORIGINAL, Edit, Step

UNREAD = np.eye(tiny.WIDTH)[1] - np.eye(tiny.WIDTH)[2]
"""Its mean is zero, so it does not move what a layer norm subtracts."""

QUICK = ("llama", "gpt2", "gemma2")
READ_WITHOUT_A_NORM = ("olmo2", "olmo3")
FAMILIES = [
    pytest.param(family, marks=() if family in QUICK else pytest.mark.reproduce)
    for family in tiny.EVERY_FAMILY
    if family not in READ_WITHOUT_A_NORM
]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_direction_that_no_weight_reads_changes_nothing(family):
    model = tiny.model(family)
    gain_offset = 1 if family.startswith(("gemma", "qwen3_5")) else 0
    for module in model.modules():
        if "Norm" in type(module).__name__ and getattr(module, "weight", torch.empty(0)).shape == (tiny.WIDTH,):
            module.weight[1:3] = -gain_offset
    engine = engine_of(model)
    step = Step.along(UNREAD, 1, beta=30)
    assert np.abs(change_with_norms_held(engine, SEQUENCES, step)).max() < 1e-3
    original, edited = logprobs(engine, SEQUENCES, [ORIGINAL, Edit((step,))])
    assert np.abs(edited - original).max() > 0.1


def test_a_direction_that_is_read_is_divided_by_the_original_norm():
    model, sequence = tiny.model(), SEQUENCES[0]
    engine = engine_of(model)
    found = change_with_norms_held(engine, [sequence], Step.along(unit(0), tiny.DEPTH, beta=20))

    entering = []
    with model.model.norm.register_forward_pre_hook(lambda _, given: entering.append(given[0][0])):
        before = model(torch.tensor([sequence.ids])).logits[0]
    root_mean_square = entering[0].square().mean(-1, keepdim=True).sqrt()
    after = before + model.lm_head(model.model.norm.weight * 20 * torch.tensor(unit(0)) / root_mean_square)
    expected = (after.log_softmax(-1) - before.log_softmax(-1))[sequence.predictors, sequence.reply]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_what_later_blocks_write_is_still_divided_so_a_deep_model_stays_finite():
    config = tiny.CONFIGS["llama"]()
    config.num_hidden_layers = 12
    engine = engine_of(tiny.model(config=config))
    assert np.isfinite(change_with_norms_held(engine, SEQUENCES, Step.along(unit(0), 0, beta=3))).all()
