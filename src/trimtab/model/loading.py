"""Load a plain transformers model from its folder, on the best device at the fastest safe precision."""

import logging
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from trimtab.core.background import map_while_importing
from trimtab.core.errors import BadInput, listing, needs
from trimtab.model.adapters import adapted, require_fitting_adapter
from trimtab.model.layout import Layout
from trimtab.model.quantised import import_bitsandbytes
from trimtab.model.source import ModelSource
from trimtab.model.spec import ModelSpec

_BUILT_IN_KERNELS = {"use_kernels": False, "attn_implementation": None, "experts_implementation": None}
"""Otherwise transformers runs code from the hub: by default on CUDA, and wherever config.json names some."""
_DEQUANTISERS = {
    "fp8": "FineGrainedFP8Config",
    "mxfp8": "FineGrainedFP8Config",
    "mxfp4": "Mxfp4Config",
    "metal": "MetalConfig",
}
"""The quantised formats that need code from the hub unless they are dequantised, each with its class of options."""
_ONLY_WITH_HUB_CODE = ("eetq", "fbgemm_fp8", "nvfp4")
_BYTES_SLOW_TO_MOVE = 2**30

_CUDA_DOES_NOT_START = (
    "This machine has an NVIDIA GPU, but torch cannot start CUDA on it. Its driver may be too old for this build of "
    "torch: update the driver, or install a build for an older CUDA."
)


def _cuda_cards(spec: ModelSpec) -> int:
    """How many cards can be used. torch counts them without starting CUDA, so its count alone does not tell."""
    cards = torch.cuda.device_count()
    if not cards or torch.cuda.is_available():
        return cards
    if spec.device != "auto":
        raise BadInput(f"The study asks for device {spec.device!r}. {_CUDA_DOES_NOT_START} Or use `device: cpu`.")
    logging.getLogger(__name__).warning("%s The model runs on the CPU.", _CUDA_DOES_NOT_START)
    return 0


def choose_device(spec: ModelSpec) -> torch.device:
    """The device that a study names or, for `auto`, the first of CUDA, MPS and the CPU that this machine has."""
    cards = _cuda_cards(spec) if spec.device.startswith(("auto", "cuda")) else 0
    present = {"cuda": cards, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if spec.device == "auto":
        return torch.device(next(name for name, count in present.items() if count))
    device = torch.device(spec.device)
    if (device.index or 0) >= present[device.type]:
        raise BadInput(f"The study asks for device {spec.device!r}, which this machine lacks. Use `device: auto`.")
    return device


def choose_dtype(spec: ModelSpec, device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware has instructions for it. float16 can overflow, so it is never picked."""
    if spec.dtype != "auto":
        return getattr(torch, spec.dtype)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hide transformers' progress bars and its report on the loaded weights, until the `with` block ends.

    The report lists the weights that a task leaves unused. Missing weights are refused by `load_weights`.
    """

    def is_not_load_report(record: logging.LogRecord) -> bool:
        return "LOAD REPORT" not in record.getMessage()

    def hidden_bar(make_bar: Any, args: Any, options: dict[str, Any]) -> Any:
        return make_bar(*args, **options | {"disable": True})

    logger = logging.getLogger("transformers.modeling_utils")
    logger.addFilter(is_not_load_report)
    previous_hook = transformers.logging.set_tqdm_hook(hidden_bar)
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(previous_hook)
        logger.removeFilter(is_not_load_report)


@contextmanager
def loading_options(source: ModelSource, part: str) -> Iterator[dict[str, Any]]:
    """Give the options that every `from_pretrained` call needs, and turn its errors into a message."""
    try:
        with quiet_transformers():
            yield {"local_files_only": True, "trust_remote_code": source.spec.trust_remote_code}
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        raise BadInput(f"The {part} of the model {source.spec.id!r} could not be loaded: {error}") from error


def load_config(source: ModelSource) -> Any:
    """A model's transformers configuration, without any kernel that it names."""
    with loading_options(source, "configuration") as options:
        config = transformers.AutoConfig.from_pretrained(source.folder, **options)
    # config.json can name code on the hub for these, which building the model would fetch and run.
    config._attn_implementation = config._experts_implementation = None
    return config


def auto_class_of(source: ModelSource) -> Any:
    """The transformers class that loads a model of this family."""
    if source.family.masked_head:
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForImageTextToText if source.family.vision else transformers.AutoModelForCausalLM


@contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of one device, and give both their own states back afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        elif device.type == "mps":
            torch.mps.manual_seed(seed)
        yield


def initial_weights(source: ModelSource) -> Any:
    """The untrained model, whole and unquantised on one device. Its weights are the same at every call."""
    device = choose_device(source.spec)
    options = {"dtype": choose_dtype(source.spec, device), "trust_remote_code": source.spec.trust_remote_code}
    with seeded(device, 0), device:
        model = auto_class_of(source).from_config(load_config(source), **options)
    return model.eval()


def _untrusted_format(source: ModelSource) -> str | None:
    """The quantised format of a checkpoint, unless the study lets it run code from the hub."""
    if source.spec.trust_remote_code:
        return None
    return (source.config.get("quantization_config") or {}).get("quant_method")


def refuse_unloadable(source: ModelSource) -> None:
    """Refuse what cannot be loaded, as far as the study and config.json tell without any weights."""
    if (method := _untrusted_format(source)) in _ONLY_WITH_HUB_CODE:
        raise BadInput(
            f"The model {source.spec.id!r} is quantised with {method}, which runs code from the Hugging Face hub. "
            "Allow that with `model.trust_remote_code: true`, or use the unquantised model."
        )
    if source.spec.quantise:
        needs("bitsandbytes", "quantise", "`model.quantise`")


def _placement(source: ModelSource, device: torch.device) -> dict[str, Any]:
    """The options that quantise a model or spread it over devices. Such a model cannot be moved once it is loaded."""
    refuse_unloadable(source)
    spec = source.spec
    options = {}
    if dequantiser := _DEQUANTISERS.get(_untrusted_format(source) or ""):
        options["quantization_config"] = getattr(transformers, dequantiser)(dequantize=True)
    if spec.quantise or "quantization_config" in source.config:
        import_bitsandbytes()
    if spec.quantise:
        bits = {f"load_in_{spec.quantise}": True, "bnb_4bit_compute_dtype": choose_dtype(spec, device)}
        options["quantization_config"] = transformers.BitsAndBytesConfig(**bits, bnb_4bit_quant_type="nf4")
    if spec.device_map or spec.quantise or "quantization_config" in source.config:
        options["device_map"] = spec.device_map or {"": str(device)}
    return options


def empty_model(source: ModelSource, auto_class: Any = None) -> Any:
    """The modules of the model without its adapter. Their parameters have shapes and take no memory."""
    refuse_unloadable(source)
    config = load_config(source)
    auto_class = auto_class or auto_class_of(source)
    with loading_options(source, "architecture"), torch.device("meta"):
        return auto_class.from_config(config, trust_remote_code=source.spec.trust_remote_code)


def check_adapter(source: ModelSource, auto_class: Any = None) -> None:
    """Refuse an adapter that does not fit its base model. It takes no weights."""
    if source.adapter_folder:
        with seeded(torch.device("cpu"), 0):  # peft draws random values for its layers.
            require_fitting_adapter(empty_model(source, auto_class), source)


def with_adapter(model: Any, source: ModelSource, *, merged: bool = False) -> Any:
    """Give a base model the source's adapter, if it has one. `check_adapter` must have passed."""
    if source.adapter_folder is None:
        return model
    with seeded(model.device, 0):  # peft draws random values before it loads the stored ones.
        wrapper = adapted(model, source)
    return wrapper.merge_and_unload() if merged else wrapper.get_base_model()


def load_weights(source: ModelSource, auto_class: Any = None) -> Any:
    """The model as transformers loads it, in evaluation mode and with its adapter. Nothing in it is patched."""
    return with_adapter(load_base(source, auto_class), source)


def _keep_first_blocks(layout: Layout, count: int) -> None:
    del layout.blocks[count:]
    layout.config.num_hidden_layers = len(layout.blocks)
    if layer_types := vars(layout.config).get("layer_types"):
        layout.config.layer_types = layer_types[:count]


def load_base(source: ModelSource, auto_class: Any = None, blocks: int | None = None) -> Any:
    """The model without its adapter. Nothing in it is patched or frozen, so it can be trained.

    With `blocks`, only that many of the first blocks are kept and moved to the device.
    """
    check_adapter(source, auto_class)
    device = choose_device(source.spec)
    dtype = choose_dtype(source.spec, device)
    placement = _placement(source, device)
    auto_class = auto_class or auto_class_of(source)
    offloaded = tempfile.TemporaryDirectory() if source.spec.device_map else None
    with loading_options(source, "weights") as options:
        options |= _BUILT_IN_KERNELS | placement
        if offloaded:
            options["offload_folder"] = offloaded.name
        model, info = auto_class.from_pretrained(
            source.folder, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    if offloaded:
        weakref.finalize(model, offloaded.cleanup)
    if missing := info["missing_keys"]:  # transformers would fill them with random numbers.
        raise BadInput(f"The model {source.spec.id!r} lacks the weights {listing(sorted(missing), 3)}.")
    if blocks is not None:
        _keep_first_blocks(Layout(model, source.family), blocks)
    return model if placement else _moved(model, device)


def _moved(model: Any, device: torch.device) -> Any:
    """Move a model to a device. Its files are only mapped until now, so this also reads them from the disk."""
    if device.type == "cpu" or model.get_memory_footprint() < _BYTES_SLOW_TO_MOVE:
        return model.to(device)
    with_index = torch.empty(0, device=device).device  # Each thread has its own current card.
    (moved,) = map_while_importing(model.to, [with_index])
    return moved
