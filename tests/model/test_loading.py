"""Loading gives a plain transformers model, and leaves the program's own settings alone."""

import logging

import pytest
import tiny
import torch
import transformers

from trimtab.backends.exact.engine import Engine
from trimtab.core.example import Prompt
from trimtab.model import loading
from trimtab.model.loading import initial_weights, load_config, load_weights
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec
from trimtab.model.tokenizer_loading import load_encoder
from trimtab.model.tokens import Encoder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return locate(ModelSpec(id=str(tiny.save(tmp_path_factory.mktemp("model"))), dtype="bfloat16", device="cpu"))


def logits_after_training(model):
    ids = torch.tensor([[1, 10, 11, 30, 31, 32]])
    optimiser = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    return model(ids).logits


def test_a_loaded_model_trains_as_transformers_own_does_even_after_an_engine_was_given_it(source):
    ours = load_weights(source)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source.folder, dtype=torch.bfloat16)
    Engine(ours, Encoder(tiny.tokenizer()))
    assert torch.equal(logits_after_training(ours), logits_after_training(theirs))
    for own, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert own.grad.any()
        assert torch.equal(own.grad, expected.grad)
        assert torch.equal(own, expected)


def test_initial_weights_are_those_of_seed_zero_and_leave_the_programs_generator_alone(source):
    torch.manual_seed(0)
    expected = transformers.AutoModelForCausalLM.from_config(load_config(source), dtype=torch.bfloat16)
    state = torch.manual_seed(7).get_state()
    torch.testing.assert_close(initial_weights(source).state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_loading_is_quiet_and_leaves_logging_and_progress_bars_as_they_were(source, capsys):
    logger = logging.getLogger("transformers.modeling_utils")
    filters = list(logger.filters)
    load_weights(source)
    assert capsys.readouterr().err == ""
    assert logger.filters == filters
    transformers.AutoModelForCausalLM.from_pretrained(source.folder)
    assert ("Loading weights" in capsys.readouterr().err) == transformers.logging.is_progress_bar_enabled()


def test_a_large_model_is_wholly_on_its_device_when_loading_ends(source, monkeypatch):
    monkeypatch.setattr(loading, "_BYTES_SLOW_TO_MOVE", 0)
    monkeypatch.setattr(loading, "choose_device", lambda spec: torch.device("meta"))
    assert {weight.device.type for weight in load_weights(source).parameters()} == {"meta"}


def test_an_encoder_is_shared_only_while_the_files_and_settings_are_the_same(tmp_path):
    def encoder(**settings):
        return load_encoder(locate(ModelSpec(id=str(tmp_path), **settings)))

    def text_seen(**settings):
        loaded = encoder(**settings)
        return loaded.decode(loaded.encode(Prompt("w1"), "w2").ids, special=True)

    tiny.save(tmp_path)
    assert encoder() is encoder(device="cpu", dtype="float32")
    assert text_seen() == "<s> <user> w1 <assistant> w2"
    assert text_seen(system="w3") == "<s> <system> w3 <user> w1 <assistant> w2"
    tiny.tokenizer(tiny.TEMPLATE.replace("{{ bos_token }}", "w4")).save_pretrained(tmp_path)
    assert text_seen() == "w4 <user> w1 <assistant> w2"
