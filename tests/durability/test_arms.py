"""The arms of a comparison."""

import edits
import numpy as np
import tiny
from tuning import prepared

from trimtab.core.edit import ORIGINAL, Edit, Gate
from trimtab.core.example import Prompt
from trimtab.durability.arms import Arm, kl_to
from trimtab.stages.cached_model import CachedModel


def test_an_arms_kl_is_that_of_its_edit_and_zero_where_a_gate_stays_closed(tmp_path):
    ctx, model, _ = prepared(tmp_path, tiny.save(tmp_path / "model"))
    cached, prompts = CachedModel(ctx, model), [Prompt(f"w{index} w{2 * index}") for index in range(12)]
    exchanges = list(zip(prompts, cached.replies(prompts, [ORIGINAL], 2)[0], strict=True))
    gated = Edit(edits.add(1, 5).steps, Gate(2, edits.unit(1), 0))
    (expected,) = cached.kl(exchanges, [gated])
    assert 0 < np.count_nonzero(expected) < len(expected)
    edits.close(kl_to(ctx, model, Arm("gated", model, gated), exchanges), expected)
