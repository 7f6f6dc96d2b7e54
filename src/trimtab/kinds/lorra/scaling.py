"""Scale a trained adapter up or down, until its KL on neutral prompts comes close to the budget."""

import json
import shutil
from pathlib import Path

import numpy as np
from jaxtyping import Float

from trimtab.core.artifact import FACTS
from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Case
from trimtab.model.model_files import ADAPTER_CONFIG
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, Split
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.train.fit import Adapter, AdapterResult, tuned_model

KL_PROMPTS, KL_TOKENS = 64, 24
_MOST_TRIES = 8
_CLOSE_ENOUGH = 0.9
_LARGEST_STEP = 4.0


class ScaledResult(AdapterResult):
    scale: float
    kl: float
    """On the select half of the neutral prompts."""


class ScaledAdapter(Adapter):
    result: ScaledResult


def neutral_kl(
    ctx: StageContext, base: Model, adapted: Model, neutral: Split
) -> list[tuple[Case, Float[np.ndarray, " tokens"]]]:
    """For each neutral prompt, the KL at each token of the base model's reply."""
    cases, cached_model = neutral.cases(1, KL_PROMPTS), CachedModel(ctx, base)
    prompts = [case.prompt for case in cases]
    (replies,) = cached_model.replies(prompts, [ORIGINAL], KL_TOKENS)
    kl = cached_model.kl_to(adapted, list(zip(prompts, replies, strict=True)))
    ends = np.cumsum([len(reply.tokens) for reply in replies])
    return list(zip(cases, np.split(kl, ends[:-1]), strict=True))


def _write_scaled(folder: Path, adapter: Adapter, scale: float) -> None:
    """The weights stay as they are, since peft multiplies their change by `lora_alpha`."""
    for name in adapter.files.keys() - {FACTS}:
        shutil.copyfile(adapter.folder / name, folder / name)
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    config["lora_alpha"] *= scale
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


@stage(Adapter, role="fit", cache=True)
def adapter_at_scale(ctx: StageContext, folder: Path, adapter: Adapter, scale: float) -> AdapterResult:
    _write_scaled(folder, adapter, scale)
    return adapter.result


def _next_scale(kl_by_scale: dict[float, float], budget: float) -> float:
    """KL grows roughly as the square of the scale. A guess that leaves the known bracket takes its middle instead."""
    scale, kl = next(reversed(kl_by_scale.items()))
    aim = (1 + _CLOSE_ENOUGH) / 2 * budget
    guess = scale * float(np.clip((aim / max(kl, 1e-12)) ** 0.5, 1 / _LARGEST_STEP, _LARGEST_STEP))
    within = max((one for one, its_kl in kl_by_scale.items() if its_kl <= budget), default=0)
    beyond = min((one for one, its_kl in kl_by_scale.items() if its_kl > budget), default=np.inf)
    return float(f"{guess if within < guess < beyond else (within * beyond) ** 0.5:.3g}")


@stage(ScaledAdapter, role="fit")
def adapter_within_budget(
    ctx: StageContext, folder: Path, model: Model, adapter: Adapter, neutral: SelectSplit, budget: float
) -> ScaledResult:
    """The largest scale that was found within the budget is kept, or else the smallest that was tried."""
    kl_by_scale: dict[float, float] = {}
    scale = 1.0
    for _ in range(_MOST_TRIES):
        scaled = tuned_model(ctx, model, adapter_at_scale(ctx, adapter, scale))
        kl = np.concatenate([tokens for _, tokens in neutral_kl(ctx, model, scaled, neutral)]).mean()
        kl_by_scale[scale] = float(kl if np.isfinite(kl) else np.finfo(np.float32).max)
        if _CLOSE_ENOUGH * budget <= kl <= budget:
            break
        scale = _next_scale(kl_by_scale, budget)
    scale = max((one for one, kl in kl_by_scale.items() if kl <= budget), default=min(kl_by_scale))
    _write_scaled(folder, adapter, scale)
    return ScaledResult(**dict(adapter.result), scale=scale, kl=kl_by_scale[scale])
