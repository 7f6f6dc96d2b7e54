"""Read the output of any torch module as vectors, and put changed vectors back."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from trimtab.core.errors import BadInput
from trimtab.model.network_files import Pooling

_AXES: dict[Pooling, str] = {
    "flatten": "examples first",
    "channel_mean": "examples, channels and then one axis or more",
    "token_mean": "examples, tokens and features",
    "first_token": "examples, tokens and features",
    "last_token": "examples, tokens and features",
}


def _main_key(output: Mapping[Any, Any]) -> Any:
    return "logits" if "logits" in output else next(iter(output))


def main_tensor(output: Any, giver: str) -> Tensor:
    """The output itself, or the first of several. Of named outputs, `logits` is preferred."""
    main = output
    if isinstance(output, Mapping) and output:
        main = output[_main_key(output)]
    elif isinstance(output, list | tuple) and output:
        main = output[0]
    if not (isinstance(main, Tensor) and main.is_floating_point()):
        found = main.dtype if isinstance(main, Tensor) else type(main).__name__
        raise BadInput(f"{giver} gives {found}, and not a tensor of floating-point numbers.")
    return main


def with_main_tensor(output: Any, main: Tensor) -> Any:
    """The output, with another tensor in the place of its `main_tensor`."""
    if isinstance(output, Tensor):
        return main
    if isinstance(output, Mapping):
        changed: Any = copy.copy(output)
        changed[_main_key(output)] = main
        return changed
    parts = [main, *output[1:]]
    return output._make(parts) if hasattr(output, "_make") else type(output)(parts)


@dataclass(frozen=True)
class ModuleOutput:
    """One batch of a module's output, as a vector at each position. A flattened output has one position."""

    tensor: Tensor
    pooling: Pooling

    @classmethod
    def of(cls, output: Any, name: str, pooling: Pooling, examples: int | None = None) -> "ModuleOutput":
        """`examples` is the size of the batch, where that is known."""
        tensor = main_tensor(output, f"The module {name!r}")
        axes_fit = {"flatten": tensor.ndim >= 1, "channel_mean": tensor.ndim >= 3}.get(pooling, tensor.ndim == 3)
        if not axes_fit or examples not in (None, len(tensor)):
            batch = f" for {examples} examples" if examples else ""
            raise BadInput(
                f"The module {name!r} gives the shape {tuple(tensor.shape)}{batch}, but the pooling `{pooling}` takes "
                f"{_AXES[pooling]}."
            )
        return cls(tensor, pooling)

    @property
    def vectors(self) -> Float[Tensor, "examples positions width"]:
        if self.pooling == "flatten":
            return self.tensor.reshape(len(self.tensor), 1, -1).float()
        if self.pooling == "channel_mean":
            return self.tensor.flatten(2).mT.float()
        return self.tensor.float()

    def holding(self, vectors: Float[Tensor, "examples positions width"]) -> Tensor:
        """A tensor like the output, whose `vectors` are these."""
        arranged = vectors.mT if self.pooling == "channel_mean" else vectors
        return torch.empty_like(self.tensor).copy_(arranged.reshape(self.tensor.shape))

    def is_real(self, attention_mask: Tensor | None) -> Float[Tensor, "examples positions"]:
        """1 at each position, but 0 at a token that is padding."""
        has_tokens = self.pooling not in ("flatten", "channel_mean")
        if not has_tokens or attention_mask is None:
            return torch.ones(self.vectors.shape[:2], device=self.tensor.device)
        if attention_mask.shape != self.tensor.shape[:2]:
            raise BadInput(
                f"`attention_mask` has the shape {tuple(attention_mask.shape)}, so it does not say which tokens are "
                f"padding in an output of the shape {tuple(self.tensor.shape)}."
            )
        return (attention_mask != 0).float().to(self.tensor.device)

    def pooled(self, attention_mask: Tensor | None) -> Float[Tensor, "examples width"]:
        """One vector for each example. It is a copy, since a later module may change the output in place."""
        vectors, is_real = self.vectors, self.is_real(attention_mask)
        if self.pooling in ("first_token", "last_token"):
            first = is_real.argmax(dim=1)
            last = is_real.cumsum(dim=1).argmax(dim=1)
            examples = torch.arange(len(vectors), device=vectors.device)
            return vectors[examples, first if self.pooling == "first_token" else last]
        return vectors.masked_fill(is_real[..., None] == 0, 0).sum(dim=1) / is_real.sum(dim=1, keepdim=True)
