"""Training several edits at once, held against plain transformers and against training each alone."""

import random

import engines
import numpy as np
import plain
import pytest
import tiny
import torch

from trimtab.backends.exact.scoring import divergence
from trimtab.core.edit import ORIGINAL, Direction
from trimtab.methods.operations import Operation
from trimtab.model.tokens import Tokens
from trimtab.train.comparison import Comparison
from trimtab.train.edit_forms import Ablations, Components, LowRankMaps, Vectors
from trimtab.train.edit_objectives import EditBatch, PreferenceWithinBudget
from trimtab.train.edit_passes import SharedPass, token_states
from trimtab.train.loop import train
from trimtab.train.spec import Optimisation

LAYER = 2


def sequences(count, seed):
    draw = random.Random(seed)
    return [Tokens((1, *draw.choices(range(6, 60), k=draw.randint(6, 10))), 4) for _ in range(count)]


def starts(count):
    vectors = np.random.default_rng(0).normal(size=(count, tiny.WIDTH)).astype(np.float32)
    return [(Direction(LAYER, "reply", vector, norm=3), 0.5) for vector in vectors]


def untrained(form, engine, candidates, scope="all", sign=1):
    operation = Operation("ablate" if form is Ablations else "add", scope, sign, tiny.DEPTH)
    if form is LowRankMaps:
        components = Components.of(engine, LAYER, sequences(8, 1), sequences(8, 2))
        return LowRankMaps(candidates, operation, components, rank=3, seed=0), operation
    return form(engine, candidates, operation), operation


def trained(engine, edits, signs, steps, budget=0.05, pass_tokens=None):
    pairs = [Comparison(*pair, signs) for pair in zip(sequences(3, 3), sequences(3, 4), strict=True)]
    objective = PreferenceWithinBudget(engine, edits, budget, pass_tokens)
    batches = [EditBatch([pairs], sequences(4, 5))] * steps
    return train(objective.tensors, batches, objective, Optimisation(rate=0.07, max_gradient_norm=1e30))


@pytest.mark.parametrize(
    ("form", "family", "scope"),
    [
        (Vectors, "gpt2", "prompt"),
        (LowRankMaps, "llama", "all"),
        (LowRankMaps, "mistral", "reply"),
        (Ablations, "llama", "reply"),
        (Ablations, "gemma2", "all"),
    ],
)
def test_the_edit_that_is_frozen_is_the_one_that_was_trained(form, family, scope):
    model = tiny.model(family)
    engine = engines.engine_of(model)
    edits, operation = untrained(form, engine, starts(2), scope, sign=-1)
    trained(engine, edits, {0: 1, 1: -1}, steps=2)

    texts = sequences(3, 6)
    shared = SharedPass(engine, texts, edits.layer, for_kl=True)
    logprobs, kls = (measure(edits, [1, 0]).detach().cpu().flip(0) for measure in (shared.logprobs, shared.kl))
    for candidate, start, own_logprobs, own_kl in zip(edits.trained(), starts(2), logprobs, kls, strict=True):
        edit = operation.edit(*candidate)
        assert not np.allclose(candidate[0].unit, start[0].unit, atol=0.01)
        original, edited = (
            torch.cat([plain.run(model, one.ids, one.prompt_length, which)[0][one.predictors] for one in texts])
            .detach()
            .log_softmax(-1)
            for which in (ORIGINAL, edit)
        )
        targets = torch.tensor([token for one in texts for token in one.reply])
        assert own_logprobs.numpy() == pytest.approx(edited.gather(1, targets[:, None])[:, 0].numpy(), abs=1e-3)
        assert own_kl.numpy() == pytest.approx((original.exp() * (original - edited)).sum(1).numpy(), abs=1e-3)


@pytest.mark.parametrize("form", [Vectors, LowRankMaps, Ablations])
def test_training_starts_from_the_untrained_edit(form):
    engine = engines.engine_of(tiny.model())
    edits, operation = untrained(form, engine, starts(1), sign=-1)
    both = [operation.edit(*starts(1)[0]), operation.edit(*edits.trained()[0])]
    before, after = divergence(engine, sequences(3, 6), both)
    assert after == pytest.approx(before, abs=1e-4)
    assert before.mean() > 0.01


def test_an_edit_is_trained_the_same_alone_as_beside_others():
    engine = engines.engine_of(tiny.model())
    (alone, _), (together, _) = (untrained(Vectors, engine, starts(count)) for count in (1, 3))
    trained(engine, alone, {0: 1}, steps=4)
    trained(engine, together, {0: 1, 1: -1, 2: 1}, steps=4, pass_tokens=110)
    assert together.trained()[0][0].vector == pytest.approx(alone.trained()[0][0].vector, abs=1e-3)


def test_kl_is_held_at_the_budget_while_the_preference_is_learned():
    engine = engines.engine_of(tiny.model())
    curves = [trained(engine, untrained(LowRankMaps, engine, starts(1))[0], {0: 1}, 40, one) for one in (0.05, 50)]
    held, free = (curve[-1]["kl"] for curve in curves)
    assert held < 1.5 * 0.05
    assert free > 4 * 0.05
    assert curves[0][-1]["preference"] < curves[0][0]["preference"] - 0.2


def test_a_map_does_not_read_an_outlier_at_the_first_token():
    model = tiny.model()
    model.get_input_embeddings().weight.data[1] *= 1000
    engine = engines.engine_of(model)
    components = Components.of(engine, LAYER, sequences(8, 1), sequences(8, 2))
    first, others = token_states(engine, sequences(8, 1) + sequences(8, 2), LAYER)
    assert first.norm(dim=1).min() > 20 * others.norm(dim=1).median()
    mean, rows = components.mean.cpu(), components.rows.cpu()
    assert ((first - mean) @ rows.T).abs().max() < 0.01
    assert ((others - mean) @ rows.T).std(dim=0).numpy() == pytest.approx(1, abs=0.02)
