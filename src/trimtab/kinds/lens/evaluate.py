"""Test a tuned lens beside the logit lens, on held-out text."""

from pathlib import Path

import numpy as np

from trimtab.core.result import Result
from trimtab.display.figures import interval
from trimtab.kinds.lens.fit import TunedLens
from trimtab.kinds.lens.texts import lens_texts
from trimtab.stages.model import Model
from trimtab.stages.sets import HeldoutSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext
from trimtab.stats.intervals import Interval, mean_interval
from trimtab.stats.verdict import Criterion, Verdict, above_zero, judged


class LayerKl(Result):
    """How far each lens's prediction at one layer is from the model's final prediction, in nats."""

    layer: int
    logit: Interval
    tuned: Interval


class LensHeadline(Result):
    layers: list[LayerKl]


class LensVerdict(Verdict[LensHeadline]):
    tokens: int


@stage(role="evaluate")
def lens_verdict(
    ctx: StageContext, folder: Path, model: Model, lens: TunedLens, heldout: HeldoutSplit, tokens: int
) -> LensVerdict:
    from trimtab.backends.exact.lenses import layer_groups, lens_kls

    engine, translators = model.engine(ctx), lens.translators
    texts = lens_texts(ctx, model, heldout, tokens)
    states = texts.states(ctx, model)
    kls = []
    for group in ctx.progress.track(layer_groups(model.depth), "Testing lenses"):
        lenses = [(states[layer], translator) for layer in group for translator in (None, translators[layer])]
        kls.append(lens_kls(engine, lenses, states[-1]))
    every_kl = np.concatenate(kls)
    logit_kl, tuned_kl = every_kl[0::2], every_kl[1::2]  # Each is layers by tokens.
    layers = [
        LayerKl(layer=layer, logit=mean_interval(logit, texts.groups), tuned=mean_interval(tuned, texts.groups))
        for layer, (logit, tuned) in enumerate(zip(logit_kl, tuned_kl, strict=True))
    ]

    kl_reduction = logit_kl - tuned_kl
    gain = mean_interval(kl_reduction.mean(axis=0), texts.groups)
    layers_improved = int((kl_reduction.mean(axis=1) > 0).sum())
    reason = (
        f"It is closer to the final prediction than the logit lens at {layers_improved} of {model.depth} layers, "
        f"by {interval(gain)} nats on average."
    )
    beats_logit_lens = Criterion("Tuned lens", above_zero(gain), reason)
    outcome, criteria = judged([beats_logit_lens], len(set(texts.groups)), by_chance=[beats_logit_lens.name])
    headline = LensHeadline(layers=layers)
    return LensVerdict(
        outcome=outcome, criteria=criteria, headline=headline, figure=gain.value, tokens=len(texts.groups)
    )
