"""The passes of a world study, against one sequence at a time in plain transformers."""

import pytest
import tiny
import torch

from trimtab.backends.exact.engine import Engine
from trimtab.kinds.world.passes import last_state_under_additions, states_after_steps
from trimtab.kinds.world.sample import encoded
from trimtab.model.layout import Layout
from trimtab.model.tokens import Encoder


@pytest.mark.parametrize(("family", "shares_tokens"), [("gpt2", True), ("llama", True), ("mistral", False)])
def test_states_and_edited_predictions_equal_those_of_plain_transformers(family, shares_tokens):
    plain, encoder = tiny.model(family), Encoder(tiny.tokenizer())
    engine = Engine(plain, encoder)
    sequences = [encoded(encoder, steps) for steps in (["w1 w2", "w3"], ["w1 w2", *(f"w{i} w9" for i in range(10))])]
    expected = [plain(torch.tensor([one.tokens.ids]), output_hidden_states=True).hidden_states for one in sequences]
    at_steps = torch.cat([states[2][0, one.ends] for states, one in zip(expected, sequences, strict=True)])
    torch.testing.assert_close(states_after_steps(engine, sequences, [2])[2], at_steps, atol=1e-4, rtol=1e-4)

    ids, vectors = sequences[1].tokens.ids, torch.randn(3, 2, tiny.WIDTH)
    assert engine.packs(len(ids)) == shares_tokens
    logits = engine.unembed(last_state_under_additions(engine, ids, [1, 2], vectors))
    is_last = (torch.arange(len(ids)) == len(ids) - 1)[:, None]
    for edit, found in zip(vectors, logits, strict=True):
        hooks = [
            block.register_forward_pre_hook(lambda _, given, added=vector * is_last: (given[0] + added, *given[1:]))
            for block, vector in zip(Layout(plain).blocks[1:3], edit, strict=True)
        ]
        torch.testing.assert_close(found, plain(torch.tensor([ids])).logits[0, -1], atol=1e-4, rtol=1e-4)
        for hook in hooks:
            hook.remove()
