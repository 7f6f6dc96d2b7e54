"""A kind of study in one file: does a difference of means tell the two classes apart, on rows that it never saw?

Name this file in TRIMTAB_PLUGINS, and a study may have the section `separation: {layer: 8}`.
"""

from pathlib import Path

from trimtab import BadInput
from trimtab import plugin as tt


class Separation(tt.Spec):
    """Tell two classes apart by the difference of their means."""

    layer: int = 1
    """The layer to read."""
    most_errors: float = 0.25
    """The greatest share of held-out examples that may fall on the wrong side."""


class Boundary(tt.DirectionsResult):
    threshold: float


class FittedBoundary(tt.Directions):
    result: Boundary


@tt.stage(FittedBoundary, role="fit")
def boundary(ctx: tt.StageContext, folder: Path, activations: tt.Activations, layer: int) -> Boundary:
    """The direction between the two means, and the point halfway between them."""
    position = activations.positions[-1]
    train = activations.contrast(layer, position)
    positive, negative = train.positive.mean(axis=0), train.negative.mean(axis=0)
    direction = tt.Direction(layer, position, positive - negative, norm=float(activations.residual_norms()[layer]))
    saved = tt.save_directions(folder, "mean_difference", [direction])
    return Boundary(**dict(saved), threshold=float((positive + negative) @ direction.unit / 2))


class Headline(tt.Result):
    errors: tt.Interval


class SeparationVerdict(tt.Verdict[Headline]):
    def tracked(self) -> dict[str, tt.TrackedMetric]:
        assert self.headline
        return {"The share of errors": tt.TrackedMetric(self.headline.errors, worse="higher", is_effect=True)}


@tt.stage(role="evaluate")
def separation_verdict(
    ctx: tt.StageContext,
    folder: Path,
    fitted: FittedBoundary,
    heldout: tt.HeldoutSplit,
    activations: tt.Activations,
    most_errors: float,
) -> SeparationVerdict:
    (direction,) = fitted.by_name.values()
    is_above = activations.at(direction.layer, direction.position) @ direction.unit > fitted.result.threshold
    is_wrong = is_above != [example.label for example in heldout.examples]
    groups = [example.group for example in heldout.examples]
    errors = tt.mean_interval(is_wrong.astype(float), groups, bounds=(0, 1))
    reason = f"{tt.interval(errors, share=True)} of held-out examples are on the wrong side."
    few_errors = tt.Criterion("Errors", tt.at_most(errors, most_errors), reason)
    outcome, criteria = tt.judged([few_errors], len(set(groups)), by_chance=[])
    return SeparationVerdict(outcome=outcome, criteria=criteria, headline=Headline(errors=errors), figure=errors.value)


def require_layer(model: tt.Model, layer: int) -> None:
    if not 0 <= layer <= model.depth:
        raise BadInput(f"`separation.layer` is {layer}, and this model's layers are 0 to {model.depth}.")


def build(spec: Separation, shared: tt.SharedAssets) -> tt.KindAssets:
    fitted = tt.Asset(
        "boundary",
        tt.call(boundary, activations=shared.activations, layer=spec.layer),
        "The direction between the two classes' means.",
        doing="Finding the direction between the two classes",
        registration=tt.Registration(chosen=lambda artifact: next(iter(artifact.by_name))),
    )
    fitted.require(require_layer, model=shared.model, layer=spec.layer)
    verdict = tt.Asset(
        "separation_verdict",
        tt.call(separation_verdict, fitted, shared.heldout, shared.heldout_activations, spec.most_errors),
        "How many held-out examples fall on the wrong side.",
        doing="Testing the direction on held-out rows",
        show=tt.VERDICT_FIELDS,
    )
    return tt.KindAssets(verdict=verdict, frozen=[fitted], direction=tt.ChosenDirection(fitted), canary=None)


def estimate(spec: Separation, size: tt.DataSize) -> tt.Cost:
    examples = size.examples["train"] + size.examples["heldout"]
    return tt.Cost(tokens=examples * size.example_tokens, cached_splits=["train", "heldout"])


tt.register(
    tt.StudyKind(
        "separation",
        Separation,
        build,
        title="Separation",
        estimate=estimate,
        needs=lambda spec, study: tt.DataNeeds(labels="two"),
    )
)
