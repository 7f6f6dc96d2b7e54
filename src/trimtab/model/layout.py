"""A loaded model's parts, found by its family's names."""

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
    """The input or output of a module within the decoder."""

    place: Place
    module: str
    output: bool
    edited: bool = True
    read: bool = True


def activations_of(value: Any) -> Tensor:
    """Some modules return more than their activations."""
    return value[0] if isinstance(value, tuple) else value


def holding(value: Any, activations: Tensor) -> Any:
    return (activations, *value[1:]) if isinstance(value, tuple) else activations


class _End(torch.nn.Module):
    """Follows the last block of a model with no final norm, so that every layer is some module's input."""

    def forward(self, stream: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return stream


class Layout:
    def __init__(self, model: Any, family: Family | None = None) -> None:
        self.model, self.family = model, family or family_of(model.config.model_type)
        self.config = model.config.get_text_config()
        self.depth: int = self.config.num_hidden_layers
        self.decoder = self._find(model, self.family.decoder)[1]
        self.blocks = self._find(self.decoder, self.family.blocks)[1]
        if self.family.final_norm is None and len(self.blocks) == self.depth:
            self.blocks.append(_End())
        self.residual_multiplier = self._factor(self.family.residual_multiplier)
        self._logit_scale = self._factor(self.family.logit_multiplier) / self._factor(self.family.logit_divisor)
        self._gains: dict[str, np.ndarray] = {}
        # In the order that a forward pass reaches them.
        self.taps = [tap for layer in range(self.depth) for tap in self._taps_of(layer)]
        end = self.family.final_norm or f"{self.family.blocks}.{self.depth}"
        self.taps.append(HookPoint(self.depth, self._find(self.decoder, end)[0], output=False))

    def _factor(self, setting: str | None) -> float:
        if setting is None:
            return 1.0
        if not isinstance(value := getattr(self.config, setting, None), int | float):
            raise BadInput(f"The model's configuration has no number called {setting}. Correct `model.layout`.")
        return float(value)

    @staticmethod
    def _find(parent: Any, *names: str) -> tuple[str, Any]:
        for name in names:
            try:
                return name, parent.get_submodule(name)
            except AttributeError:
                continue
        raise BadInput(
            f"The model's {type(parent).__name__} has no module {' or '.join(names)}, so its layout is not the one "
            "expected. Name its modules under `model.layout`."
        )

    def in_block(self, layer: int, *names: str) -> tuple[str, Any]:
        """The first of these modules that a block has, and its name within the decoder."""
        return self._find(self.decoder, *(f"{self.family.blocks}.{layer}.{name}" for name in names))

    def expert_writers(self, layer: int) -> Iterator[tuple[str, int]]:
        """For a model with experts, every parameter that a block's MLP writes to the residual stream through.

        Each comes with its name within the decoder, and its axis of the stream. A block may have routed experts, a
        shared expert beside them, or a dense MLP in their place.
        """
        family, block = self.family, f"{self.family.blocks}.{layer}"
        assert family.experts_axis
        axes: dict[str, int] = {family.mlp_out: family.experts_axis, f"{family.mlp_out}_bias": 1}
        axes |= {f"{matrix}.{part}": 0 for matrix in family.beside_experts for part in ("weight", "bias")}
        present = dict(self.blocks[layer].named_parameters())
        if not axes.keys() & present.keys():
            raise BadInput(f"The model has no parameter {block}.{family.mlp_out}. Name it under `model.layout`.")
        yield from ((f"{block}.{name}", axis) for name, axis in axes.items() if name in present)

    def _taps_of(self, layer: int) -> list[HookPoint]:
        family, (heads, _) = self.family, self.in_block(layer, *self.family.attention_out)
        taps = [
            HookPoint(layer, f"{family.blocks}.{layer}", output=False),
            HookPoint((layer, "heads"), heads, output=False),
        ]
        writers: Any = (((layer, "attention"), heads), ((layer, "mlp"), self.in_block(layer, family.mlp)[0]))
        for (place, module), norm in zip(writers, family.post_norms or (None, None), strict=True):
            if place[1] == "mlp" and not family.experts_axis:
                taps.append(HookPoint((layer, "neurons"), self.in_block(layer, family.mlp_out)[0], output=False))
            taps.append(HookPoint(place, module, output=True, read=not norm))
            taps += [HookPoint(place, self.in_block(layer, norm)[0], output=True, edited=False)] if norm else []
        return taps

    def _gain(self, layer: int, norm: str) -> np.ndarray:
        name, module = self.in_block(layer, norm)
        if name not in self._gains:
            self._gains[name] = (weight_of(module).float() + self.family.gain_offset).cpu().numpy()
        return self._gains[name]

    def localised(self, step: Step) -> Step:
        """A step as it acts at its tap.

        A norm that follows a sublayer scales each coordinate by its gain. So what must go from the sublayer's output,
        for a direction to be gone after the norm, is the direction times that gain. A weight edit can do the same.
        """
        if not self.family.post_norms or step.site not in ("attention", "mlp"):
            return step
        gain = self._gain(step.layer, self.family.post_norms[step.site == "mlp"])
        basis = np.ascontiguousarray(np.linalg.qr((step.read * gain).T)[0].T)
        return replace(step, read=basis, write=basis)

    def neuron_writes(self, layer: int) -> Float[Tensor, "neurons width"] | None:
        """None where they are spread over experts, or quantised."""
        if self.family.experts_axis or getattr(self.model, "is_quantized", False):
            return None
        weight = weight_of(out := self.in_block(layer, self.family.mlp_out)[1]).float()
        writes = (weight.T if isinstance(out, torch.nn.Linear) else weight) * self.residual_multiplier
        return writes * writes.new_tensor(self._gain(layer, norms[1])) if (norms := self.family.post_norms) else writes

    def unembed(self, states: Float[Tensor, "tokens width"]) -> Float[Tensor, "tokens vocabulary"]:
        """Raw logits: nothing in the model's generation config applies."""
        if self.family.masked_head:
            return self.model.get_submodule(self.family.masked_head)(states)
        logits = self.model.get_output_embeddings()(self.decoder.get_submodule(self.family.final_norm)(states))
        if self._logit_scale != 1:
            logits = logits * self._logit_scale
        cap = getattr(self.model.config, "final_logit_softcapping", None)
        return (cap * torch.tanh(logits / cap) if cap else logits).to(states.device)


def weight_of(module: Any) -> Tensor:
    """Also where it has been offloaded."""
    return (module._hf_hook.weights_map["weight"] if module.weight.is_meta else module.weight).detach()
