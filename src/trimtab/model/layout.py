"""Find the parts of a loaded model by the names that its family gives them. The model is only read."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.core.edit import Place, Step
from trimtab.core.errors import BadInput
from trimtab.model.families import Family, family_of


@dataclass(frozen=True)
class HookPoint:
    """The input or output of a module, where the activations of a place are edited or read.

    A sublayer that is followed by a norm has two hook points: it is edited before the norm, and read after it.
    """

    place: Place
    module: str
    """The module's name within the decoder."""
    output: bool
    """True for the module's output, and False for its input."""
    edited: bool = True
    read: bool = True


def activations_of(value: Any) -> Tensor:
    """The activations in a module's input or output, which may be a tuple that holds more."""
    return value[0] if isinstance(value, tuple) else value


def with_activations(value: Any, activations: Tensor) -> Any:
    """A module's input or output, with its activations replaced."""
    return (activations, *value[1:]) if isinstance(value, tuple) else activations


def weight_of(module: Any) -> Tensor:
    """A module's weight, even if accelerate has offloaded it."""
    weight = module._hf_hook.weights_map["weight"] if module.weight.is_meta else module.weight
    return weight.detach()


def _matrix_of(projection: Any) -> Float[Tensor, "inputs outputs"]:
    """What each input of a linear layer adds to its output, with any adapter on it."""
    if hasattr(projection, "base_layer"):
        inputs = torch.eye(projection.in_features, dtype=projection.weight.dtype, device=execution_device(projection))
        with torch.no_grad():
            return projection(inputs).float() - projection(torch.zeros_like(inputs[:1])).float()
    matrix = weight_of(projection).float()
    return matrix.T if isinstance(projection, torch.nn.Linear) else matrix  # GPT-2 stores its matrices transposed.


def execution_device(module: Any) -> torch.device:
    """The device on which a module computes. An offloaded module's weights lie elsewhere until it runs."""
    parameter = next(module.parameters(), None)
    if parameter is None:
        return torch.device("cpu")
    if parameter.is_meta:
        for part in module.modules():
            runs_on = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
            if runs_on is not None:
                return torch.device(runs_on)
    return parameter.device


def _find(parent: Any, *names: str) -> tuple[str, Any]:
    """The name and the module of the first of these submodules that exists."""
    for name in names:
        try:
            return name, parent.get_submodule(name)
        except AttributeError:
            continue
    raise BadInput(
        f"The model's {type(parent).__name__} has no module {' or '.join(names)}, so its layout is not the one "
        "expected. Name its modules under `model.layout`."
    )


class Layout:
    """A model's decoder, blocks, hook points and output head."""

    def __init__(self, model: Any, family: Family | None = None) -> None:
        self.model = model
        self.family = family or family_of(model.config.model_type)
        self.config = model.config.get_text_config()
        self.depth: int = self.config.num_hidden_layers
        _, self.decoder = _find(model, self.family.decoder)
        _, self.blocks = _find(self.decoder, self.family.blocks)
        self.residual_multiplier = self._factor(self.family.residual_multiplier)
        self._logit_scale = self._factor(self.family.logit_multiplier) / self._factor(self.family.logit_divisor)
        self._gains: dict[str, np.ndarray] = {}
        self._devices: dict[int, torch.device] = {}
        self.hook_points = [point for layer in range(self.depth) for point in self._hook_points_in(layer)]
        """In the order in which a forward pass reaches them."""
        self.hook_points.append(self._last_hook_point())

    def _factor(self, setting: str | None) -> float:
        """The value of a setting in the model's configuration, or 1 if the family has no such setting."""
        if setting is None:
            return 1.0
        value = getattr(self.config, setting, None)
        if not isinstance(value, int | float):
            raise BadInput(f"The model's configuration has no number called {setting}. Correct `model.layout`.")
        return float(value)

    def in_block(self, layer: int, *names: str) -> tuple[str, Any]:
        """The first of these modules that a block has: its name within the decoder, and the module."""
        return _find(self.decoder, *(f"{self.family.blocks}.{layer}.{name}" for name in names))

    def _hook_points_in(self, layer: int) -> Iterator[HookPoint]:
        family = self.family
        attention_norm, mlp_norm = family.post_norms or (None, None)
        attention_out, _ = self.in_block(layer, *family.attention_out)
        mlp, _ = self.in_block(layer, family.mlp)

        def after_sublayer(place: Place, module: str, norm: str | None) -> Iterator[HookPoint]:
            yield HookPoint(place, module, output=True, read=not norm)
            if norm:
                norm_name, _ = self.in_block(layer, norm)
                yield HookPoint(place, norm_name, output=True, edited=False)

        yield HookPoint(layer, f"{family.blocks}.{layer}", output=False)
        yield HookPoint((layer, "heads"), attention_out, output=False)
        yield from after_sublayer((layer, "attention"), attention_out, attention_norm)
        if not family.experts_axis:
            mlp_out, _ = self.in_block(layer, family.mlp_out)
            yield HookPoint((layer, "neurons"), mlp_out, output=False)
        yield from after_sublayer((layer, "mlp"), mlp, mlp_norm)

    def _last_hook_point(self) -> HookPoint:
        """The last layer is the final norm's input or, in a model without that norm, the last block's output."""
        if self.family.final_norm is None:
            return HookPoint(self.depth, f"{self.family.blocks}.{self.depth - 1}", output=True)
        final_norm, _ = _find(self.decoder, self.family.final_norm)
        return HookPoint(self.depth, final_norm, output=False)

    def device_of(self, place: Place) -> torch.device:
        """The device of the block that a place lies in. The last layer counts as part of the last block."""
        layer = place if isinstance(place, int) else place[0]
        block = min(layer, self.depth - 1)
        if block not in self._devices:
            self._devices[block] = execution_device(self.blocks[block])
        return self._devices[block]

    def expert_writers(self, layer: int) -> Iterator[tuple[str, int]]:
        """For a model with experts, every parameter that a block's MLP writes to the residual stream through.

        Each comes with its name within the decoder, and its axis of the stream. A block may have routed experts, a
        shared expert beside them, or a dense MLP in their place.
        """
        family = self.family
        block = f"{family.blocks}.{layer}"
        assert family.experts_axis
        axes: dict[str, int] = {family.mlp_out: family.experts_axis, f"{family.mlp_out}_bias": 1}
        axes |= {f"{matrix}.{part}": 0 for matrix in family.beside_experts for part in ("weight", "bias")}
        present = dict(self.blocks[layer].named_parameters())
        if not axes.keys() & present.keys():
            raise BadInput(f"The model has no parameter {block}.{family.mlp_out}. Name it under `model.layout`.")
        yield from ((f"{block}.{name}", axis) for name, axis in axes.items() if name in present)

    def _gain(self, layer: int, norm: str) -> np.ndarray:
        """What a norm in a block multiplies each coordinate by."""
        name, module = self.in_block(layer, norm)
        if name not in self._gains:
            gain = weight_of(module).float() + self.family.gain_offset
            self._gains[name] = gain.cpu().numpy()
        return self._gains[name]

    def localised(self, step: Step) -> Step:
        """The step that has the effect of `step` when it is applied at its hook point in this model.

        The two differ only where a norm follows a sublayer. That norm scales each coordinate by its gain, so for a
        direction to be gone after the norm, the direction times the gain must be removed from the sublayer's output.
        A weight edit can do the same.
        """
        if not self.family.post_norms or step.site not in ("attention", "mlp"):
            return step
        attention_norm, mlp_norm = self.family.post_norms
        gain = self._gain(step.layer, mlp_norm if step.site == "mlp" else attention_norm)
        orthonormal_columns, _ = np.linalg.qr((step.read * gain).T)
        basis = np.ascontiguousarray(orthonormal_columns.T)
        return replace(step, read=basis, write=basis)

    def neuron_writes(self, layer: int) -> Float[Tensor, "neurons width"] | None:
        """What each MLP neuron of a block adds to the residual stream. None for experts and for quantised weights."""
        if self.family.experts_axis or getattr(self.model, "is_quantized", False):
            return None
        _, projection = self.in_block(layer, self.family.mlp_out)
        writes = _matrix_of(projection) * self.residual_multiplier
        if self.family.post_norms:
            _, mlp_norm = self.family.post_norms
            writes = writes * writes.new_tensor(self._gain(layer, mlp_norm))
        return writes

    def unembed(self, states: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens vocabulary"]:
        """The raw logits for states of the last layer. Nothing in the model's generation config applies."""
        if self.family.masked_head:
            return self.model.get_submodule(self.family.masked_head)(states)
        return self.logits(self.normed(states))

    def normed(self, states: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens width"]:
        """The final norm's output for states of the last layer."""
        return self.decoder.get_submodule(self.family.final_norm)(states).to(states.device)

    def logits(self, normed: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens vocabulary"]:
        """The raw logits for the final norm's output."""
        logits = self.model.get_output_embeddings()(normed)
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        cap = getattr(self.model.config, "final_logit_softcapping", None)
        if cap:
            logits = cap * torch.tanh(logits / cap)
        return logits.to(normed.device)
