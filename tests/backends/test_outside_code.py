"""The libraries that the engine uses neither change the program around it nor fetch code."""

import importlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass

import anyio
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from trimtab.backends.exact.engine import Engine
from trimtab.core.errors import BadInput
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec


def test_importing_the_engine_gives_no_object_a_save_method():
    @dataclass
    class Options:
        save: bool

    assert not hasattr(object(), "save")
    assert anyio.run(anyio.sleep, 0) is None
    with pytest.raises(TypeError, match="save"):
        Options()


@pytest.fixture
def save_method():
    """As importing nnsight leaves it."""
    import nnsight
    from nnsight._c import mount, unmount

    mount(nnsight.save, "save")
    yield
    unmount("save")


def test_a_program_that_imported_nnsight_first_keeps_its_save_method(save_method):
    importlib.reload(importlib.import_module("trimtab.backends.exact.tracing"))
    assert hasattr(torch.ones(1), "save")


@pytest.mark.reproduce
@pytest.mark.parametrize(("settings", "has_save"), [({}, False), ({"PYMOUNT": True}, True)])
def test_the_programs_own_nnsight_settings_stay_in_force(tmp_path, settings, has_save):
    (path := tmp_path / "nnsight.yaml").write_text(json.dumps({"APP": {"REMOTE_LOGGING": False, **settings}}))
    program = (
        "import os, trimtab.backends.exact.engine, nnsight\n"
        "print(hasattr(object(), 'save'), nnsight.CONFIG.APP.REMOTE_LOGGING, os.environ['NNSIGHT_CONFIG'])"
    )
    environment = os.environ | {"NNSIGHT_CONFIG": str(path)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert printed.split() == [str(has_save), "False", str(path)]


def source_of(folder, settings, **keys):
    """A saved model, with more settings in its config.json."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return locate(ModelSpec(id=str(folder), device="cpu", **{"dtype": "float32"} | keys))


@pytest.fixture
def fetched(monkeypatch):
    """The kernels that transformers tried to fetch. None is."""
    names = []

    def refuse(name, **_):
        names.append(name)
        raise FileNotFoundError(name)

    monkeypatch.setattr(transformers.integrations.hub_kernels, "get_kernel_hub", refuse)
    return names


@pytest.mark.parametrize("keys", [{}, {"device_map": {"": "cpu"}}, {"trust_remote_code": True}])
def test_no_model_is_loaded_with_kernels_from_the_hub(tmp_path, fetched, keys):
    assert Engine.load(source_of(tiny.save(tmp_path), {}, **keys)).model.use_kernels is False


@pytest.mark.parametrize("load", [Engine.load, Engine.untrained])
def test_a_kernel_that_the_configuration_names_is_not_fetched(tmp_path, fetched, load):
    engine = load(source_of(tiny.save(tmp_path), {"attn_implementation": "kernels-community/flash-attn2"}))
    assert (fetched, engine.own_attention) == ([], True)


def test_a_checkpoint_whose_format_needs_code_from_the_hub_is_dequantised(tmp_path, fetched, monkeypatch):
    monkeypatch.setattr("transformers.quantizers.quantizer_mxfp4.is_triton_available", lambda *_: True)
    weights = load_file(tiny.save(tmp_path, tiny.model("gpt_oss")) / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.down_proj", "experts.gate_up_proj"))]:
        experts, _, outputs = weights.pop(name).shape
        weights[f"{name}_blocks"] = torch.full((experts, outputs, 1, 16), 0x22, dtype=torch.uint8)  # Two ones.
        weights[f"{name}_scales"] = torch.full((experts, outputs, 1), 125, dtype=torch.uint8)  # A quarter.
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    engine = Engine.load(source_of(tmp_path, {"quantization_config": {"quant_method": "mxfp4"}}, dtype="bfloat16"))
    assert engine.layout.blocks[0].mlp.experts.down_proj.unique().tolist() == [0.25]
    assert fetched == []


def test_a_checkpoint_that_runs_only_with_code_from_the_hub_needs_trust(tmp_path, fetched):
    with pytest.raises(BadInput, match=r"quantised with eetq.*trust_remote_code: true"):
        Engine.load(source_of(tiny.save(tmp_path), {"quantization_config": {"quant_method": "eetq"}}))
