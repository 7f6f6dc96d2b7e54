"""The stage that trains an adapter."""

import gc
import weakref
from concurrent.futures.process import BrokenProcessPool

import adapters
import forks
import pytest
import tiny
import torch
from tuning import killed_at, prepared

from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.progress import Progress
from trimtab.model.spec import ModelSpec
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import described_model
from trimtab.train import adapter_training
from trimtab.train.fit import trained_adapter, tuned_model
from trimtab.train.spec import Training

TRAINING = Training(steps=12, rate=0.02, rank=2)


def replies(ctx, model, samples):
    prompts = [example.prompt for example in samples.examples[:4]]
    return CachedModel(ctx, model).replies(prompts, [ORIGINAL], 5)[0]


def test_an_adapter_is_a_model_that_plain_peft_loads_and_that_can_be_trained_further(tmp_path):
    weights = tiny.save(tmp_path / "model")  # The planted model cannot end a reply.
    ctx, base, samples = prepared(tmp_path, weights)
    before = replies(ctx, base, samples)
    adapter = trained_adapter(ctx, base, samples, TRAINING.model_copy(update={"steps": 40}), 0)
    tuned = tuned_model(ctx, base, adapter)
    after = replies(ctx, tuned, samples)
    assert {(reply.text, reply.cut_off) for reply in after} == {("sure w1", False)}
    assert adapter.curve["step"].to_list() == list(range(1, 41))

    with_peft = adapters.with_peft(weights, adapter.folder)
    ids = torch.tensor([base.encoder(ctx).encode(samples.examples[0].prompt).ids])
    written = with_peft.generate(input_ids=ids, max_new_tokens=5, do_sample=False)[0, ids.shape[1] :]
    assert tuple(written.tolist()) == after[0].tokens
    assert described_model(ctx, ModelSpec(id=str(adapter.folder), dtype="float32")).identity == tuned.identity

    further = trained_adapter(ctx, tuned, samples, Training(steps=1, rank=8), 0)
    assert further.result.first_loss == pytest.approx(adapter.result.last_loss, abs=0.1)
    assert further.result.parameters == adapter.result.parameters
    assert tuned_model(ctx, tuned, further).fingerprint != tuned.fingerprint
    with ctx.uncached():
        assert replies(ctx, base, samples) == before


def test_training_holds_the_only_copy_of_the_model_and_frees_it(tmp_path, monkeypatch):
    weights = tiny.save(tmp_path / "model")  # Another test's engine may still hold a model that tests share.
    ctx, base, samples = prepared(tmp_path, weights)
    held = [weakref.ref(base.engine(ctx)._original)]
    load = adapter_training.load_base

    def load_alone(source):
        assert held[-1]() is None
        model = load(source)
        held.append(weakref.ref(model))
        return model

    monkeypatch.setattr(adapter_training, "load_base", load_alone)
    gc.disable()
    try:
        trained_adapter(ctx, base, samples, Training(steps=1), 0)
        assert [one() for one in held] == [None, None]
    finally:
        gc.enable()


@pytest.mark.not_simulated
def test_a_killed_run_goes_on_from_its_checkpoint_to_the_same_bytes(tmp_path, weights):
    with pytest.raises(BrokenProcessPool):
        forks.result_of(killed_at, 5, tmp_path / "killed", weights, TRAINING)
    steps = []
    progress = Progress(lambda doing, step, total: steps.append(step))
    resumed = trained_adapter(*prepared(tmp_path / "killed", weights, progress), TRAINING, 0)
    whole = trained_adapter(*prepared(tmp_path / "whole", weights), TRAINING, 0)
    assert steps == list(range(5, 13))
    assert resumed.files == whole.files
    assert not list((tmp_path / "killed").rglob("checkpoints/*"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"reply": None}, "each with a reply"),
        ({"dtype": "float16"}, "bfloat16"),
        pytest.param({"device_map": {"model": "cpu", "lm_head": "disk"}}, "offloaded", marks=pytest.mark.not_simulated),
    ],
)
def test_what_cannot_be_trained_is_refused(tmp_path, weights, keys, message):
    with pytest.raises(BadInput, match=message):
        trained_adapter(*prepared(tmp_path, weights, **keys), TRAINING, 0)
