"""The training loop, held against a plain peft loop and plain transformers."""

import random

import engines
import numpy as np
import pytest
import tiny
import torch
from training import plain_peft_loop, trimtab_loop

from trimtab.core.edit import ORIGINAL, Edit, Step
from trimtab.core.errors import BadInput, Problem
from trimtab.core.example import Prompt
from trimtab.core.progress import Progress
from trimtab.model.hooks import applied
from trimtab.model.interventions import Interventions
from trimtab.model.layout import Layout
from trimtab.model.tokens import Encoder, Tokens
from trimtab.train import memory
from trimtab.train.batches import batches_of, passes_of
from trimtab.train.checkpoint import Checkpoint
from trimtab.train.forward import TrainableModel
from trimtab.train.loop import Diverged, Loss, Position, train
from trimtab.train.lora import trainable_tensors, with_new_lora
from trimtab.train.objectives import ReplyLoss
from trimtab.train.spec import Lora, Optimisation, Training


def sequences(count=10):
    draw = random.Random(0)
    lengths = [draw.randint(5, 14) for _ in range(count)]
    return [Tokens(tuple(draw.choices(range(6, 60), k=length)), draw.randint(1, 4)) for length in lengths]


def with_lora(model):
    return with_new_lora(model, Lora(rank=2), seed=0)


def edit_of(scope="all"):
    rows = np.random.default_rng(0).normal(size=(2, tiny.WIDTH)) / tiny.WIDTH**0.5
    added = Step.along(rows[0], 1, beta=3, scope=scope)
    return Edit((added, Step.along(rows[1], 2, alpha=1, site="mlp"), Step.along(rows[1], tiny.DEPTH, alpha=1)))


@pytest.mark.parametrize("pass_tokens", [None, 24, 4], ids=["one pass", "accumulated", "checkpointed"])
def test_the_loop_gives_the_weights_of_a_plain_peft_loop(pass_tokens):
    settings = Training(epochs=2, batch=4, rate=3e-3, weight_decay=0.1, warmup=0.3, pass_tokens=pass_tokens)
    batches = batches_of(sequences(), settings, seed=0)
    ours, plain = with_lora(engines.on_device(tiny.model())), with_lora(tiny.model())
    before = {name: tensor.detach().clone() for name, tensor in plain.named_parameters()}
    trimtab_loop(ours, batches, settings)
    plain_peft_loop(plain, batches, settings)
    for (name, expected), found in zip(plain.named_parameters(), ours.parameters(), strict=True):
        torch.testing.assert_close(found.cpu(), expected, atol=2e-5, rtol=0)
        assert ((expected - before[name]).abs().max() > 1e-3) == ("lora_" in name)


@pytest.mark.parametrize("family", tiny.EVERY_FAMILY)
def test_every_family_gets_the_loss_of_plain_transformers_and_the_same_gradients_when_checkpointed(family):
    batch, plain = sequences(3), tiny.model(family)
    expected = []
    for one in batch:
        logprobs = plain(input_ids=torch.tensor([one.ids]), use_cache=False).logits[0].log_softmax(-1)
        expected.append(logprobs[one.predictors, list(one.reply)])
    model = engines.on_device(plain)
    parameters = list(trainable_tensors(with_lora(model)).values())
    gradients = []
    for pass_tokens in (1000, 1):
        found = TrainableModel(model, pass_tokens=pass_tokens).reply_logprobs(batch)
        torch.testing.assert_close(found.cpu(), torch.cat(expected), atol=2e-4, rtol=0)
        gradients.append(
            [one for one in torch.autograd.grad(found.sum(), parameters, allow_unused=True) if one is not None]
        )
    torch.testing.assert_close(*gradients)
    assert any(one.any() for one in gradients[0])


def test_an_edit_acts_in_training_as_it_does_on_a_plain_model():
    batch, plain, edit = sequences(3), tiny.model(), edit_of("reply")
    model = TrainableModel(engines.on_device(plain))
    found = model.reply_logprobs(batch, Interventions.from_edits([edit], model.layout))
    for one, logprobs in zip(batch, found.cpu().split([len(one.reply) for one in batch]), strict=True):
        with applied(Layout(plain), edit, prompt_length=one.prompt_length):
            expected = plain(input_ids=torch.tensor([one.ids])).logits[0].log_softmax(-1)
        torch.testing.assert_close(logprobs, expected[one.predictors, list(one.reply)], atol=1e-4, rtol=0)


def test_checkpointed_passes_keep_their_own_edits_when_one_loss_joins_them():
    base = engines.on_device(tiny.model())
    parameters = list(trainable_tensors(with_lora(base)).values())
    batch = sequences(5)

    def gradients(pass_tokens):
        model = TrainableModel(base, pass_tokens=pass_tokens)
        edits = Interventions.from_edits([ORIGINAL, edit_of("reply")], model.layout)
        block_runs = []
        with model.layout.blocks[1].mlp.register_forward_pre_hook(lambda *_: block_runs.append(1)):
            edited = model.reply_logprobs(batch[:2], edits, [1, 0]).sum()
            loss = edited - model.reply_logprobs(batch[2:]).sum()
            return torch.autograd.grad(loss, parameters), len(block_runs)

    (kept, runs_when_kept), (recomputed, runs_when_recomputed) = gradients(1000), gradients(1)
    assert (runs_when_kept, runs_when_recomputed) == (2, 4)
    torch.testing.assert_close(recomputed, kept)


def test_the_same_loop_trains_an_edit_on_a_frozen_model():
    model = TrainableModel(engines.on_device(tiny.model()), pass_tokens=8)
    edits = Interventions.from_edits([Edit(edit_of().steps[:1])], model.layout, trainable=True)
    told = []
    progress = Progress(lambda *report: told.append(report))
    batches = [sequences(2)] * 8
    curve = train(
        dict(edits.named_parameters()), batches, ReplyLoss(model, edits), Optimisation(rate=0.05), progress=progress
    )
    assert curve[-1]["loss"] < curve[0]["loss"] - 0.3
    assert told == [("Training", step, 8) for step in range(9)]


@pytest.mark.not_simulated
def test_a_bfloat16_model_trains_a_float32_adapter_under_an_edit():
    base = engines.on_device(tiny.model()).bfloat16()
    tensors = trainable_tensors(with_lora(base))
    model = TrainableModel(base, pass_tokens=8)
    objective = ReplyLoss(model, Interventions.from_edits([edit_of()], model.layout))
    curve = train(tensors, [sequences(2)] * 6, objective, Optimisation(rate=0.02))
    assert curve[-1]["loss"] < curve[0]["loss"] - 0.3
    assert {tensor.dtype for tensor in tensors.values()} == {torch.float32}


@pytest.mark.not_simulated
def test_a_pass_keeps_no_more_than_the_estimate_of_its_memory():
    config = tiny.CONFIGS["llama"]()
    config.hidden_size, config.intermediate_size, config.head_dim = 256, 896, 64  # In the proportions of an 8B model.
    base = engines.on_device(tiny.model(config=config)).bfloat16()
    base.set_attn_implementation("sdpa")
    trainable_tensors(with_lora(base))

    def kept_bytes(rows, pass_tokens):
        sizes = {}

        def note(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            TrainableModel(base, pass_tokens=pass_tokens).reply_logprobs([Tokens((7,) * 33, 1)] * rows)
        return sum(sizes.values())

    estimate = 32 * memory.bytes_per_token(Layout(base))
    assert 0.5 * estimate < kept_bytes(2, 1000) - kept_bytes(1, 1000) < estimate
    assert kept_bytes(2, 1) - kept_bytes(1, 1) < 0.1 * estimate


def test_each_epoch_has_every_sample_and_each_pass_keeps_to_its_budget():
    batches = batches_of(range(10), Training(epochs=2, batch=4), seed=1)
    first, second = ([one for batch in part for one in batch] for part in (batches[:3], batches[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    passes = passes_of(sequences(20), 26)
    assert sorted(one.ids for group in passes for one in group) == sorted(one.ids for one in sequences(20))
    assert all(len(group) * max(map(len, group)) <= 26 for group in passes)
    assert len(passes) < 20


def test_random_draws_and_an_objectives_own_state_are_resumed(tmp_path):
    def run(checkpoint, stop_at=None):
        tensors = {"weight": torch.zeros(3, requires_grad=True), "total": torch.zeros(())}

        def objective(batch, position):
            if position.step == stop_at:
                raise KeyboardInterrupt
            tensors["total"] += batch
            yield Loss((tensors["weight"] - tensors["total"] * torch.randn(3)).square().sum())

        return train(tensors, [1, 2, 3, 4], objective, Optimisation(rate=0.1), checkpoint=checkpoint)

    checkpoint = Checkpoint(tmp_path / "state.safetensors", every_seconds=0)
    with pytest.raises(KeyboardInterrupt):
        run(checkpoint, stop_at=2)
    assert run(checkpoint, stop_at=0) == run(None)
    checkpoint.path.write_bytes(checkpoint.path.read_bytes()[:-9])
    assert run(checkpoint) == run(None)


def test_a_loss_that_stops_being_finite_ends_the_run_with_the_step_and_a_remedy():
    weight = torch.ones((), requires_grad=True)
    with pytest.raises(Diverged, match=r"step 3 of 4, where the loss was inf\. Lower `training.rate` from 0.01"):
        train({"w": weight}, [1, 1, 0, 1], lambda batch, _: [Loss(weight / batch)], Optimisation(rate=0.01))
    assert weight.isfinite()


def test_running_out_of_memory_names_the_setting_that_cures_it():
    def objective(batch, position: Position):
        raise torch.OutOfMemoryError

    with pytest.raises(Problem, match=r"step 1 .*`training.pass_tokens`"):
        train({"w": torch.ones((), requires_grad=True)}, [1], objective, Optimisation())


def test_a_misspelt_module_is_refused_even_beside_one_that_exists():
    with pytest.raises(BadInput, match="no matrix called 'v_prj'"):
        with_new_lora(tiny.model(), Lora(modules=("q_proj", "v_prj")), seed=0)


@pytest.mark.parametrize(
    ("after_a_turn", "ending"), [(" <user> w0", ["<user>"]), (" w0 </s> w1", ["w0", "</s>"]), ("", ["</s>"])]
)
def test_a_sample_ends_with_the_token_that_ends_a_turn(after_a_turn, ending):
    template = tiny.TEMPLATE.replace("{% endfor %}", after_a_turn + "{% endfor %}")
    encoder = Encoder(tiny.tokenizer(template))
    assert encoder.tokenizer.convert_ids_to_tokens(encoder.finished(Prompt("w5"), "w6").reply) == ["w6", *ending]


def test_states_are_those_of_plain_transformers_with_the_same_gradients_when_checkpointed():
    batch, plain, layers = sequences(3), tiny.model(), [1, 2]
    hidden = [plain(torch.tensor([one.ids]), output_hidden_states=True).hidden_states for one in batch]
    expected = [
        torch.cat([own[layer][0, one.predictors] for own, one in zip(hidden, batch, strict=True)]) for layer in layers
    ]
    model = engines.on_device(plain)
    parameters = list(trainable_tensors(with_lora(model)).values())
    gradients = []
    for pass_tokens in (1000, 1):
        found = TrainableModel(model, pass_tokens=pass_tokens).states(batch, layers)
        torch.testing.assert_close(found.cpu(), torch.stack(expected), atol=1e-5, rtol=1e-4)
        gradients.append(torch.autograd.grad(found.square().sum(), parameters, allow_unused=True))
    assert gradients[0][-1] is None  # The last block was not run.
    torch.testing.assert_close(*gradients)
