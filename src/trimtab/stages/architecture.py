"""What a model's modules say about it. They are built from its configuration, with no weights."""

from pathlib import Path

from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.model.source import ModelSource
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext


class Architecture(Result):
    neurons: list[int] | None


@stage(role="prepare", cache=True)
def architecture(ctx: StageContext, folder: Path, model: Model) -> Architecture:
    """Refuse a model that lacks a module which its layout names or its adapter changes, and count its neurons.

    The counts are None where the neurons have no single matrix of write vectors.
    """
    from trimtab.model.layout import Layout
    from trimtab.model.loading import check_adapter, empty_model

    source = model.source(ctx)
    check_adapter(source)
    layout = Layout(empty_model(source), source.family)
    if source.family.experts_axis or source.spec.quantise or "quantization_config" in source.config:
        return Architecture(neurons=None)
    projections = [layout.in_block(block, source.family.mlp_out)[1] for block in range(model.depth)]
    return Architecture(neurons=[projection.weight.numel() // model.width for projection in projections])


@stage(role="prepare", cache=True)
def classifier_architecture(ctx: StageContext, folder: Path, source: ModelSource) -> Result:
    """Refuse a classifier that has no tokenizer, or whose configuration describes no classifier."""
    import transformers

    from trimtab.model.loading import check_adapter, empty_model
    from trimtab.model.tokenizer_loading import load_tokenizer

    load_tokenizer(source)
    empty_model(source, transformers.AutoModelForSequenceClassification)
    check_adapter(source, transformers.AutoModelForSequenceClassification)
    return Result()


def neurons_in(ctx: StageContext, model: Model, block: int) -> int:
    """The number of neurons in a block. A block whose neurons cannot be pushed or patched is refused."""
    if block >= model.depth:
        raise BadInput(f"There is no block {block}: this model's are 0 to {model.depth - 1}.")
    counts = architecture(ctx, model).result.neurons
    if counts is None:
        raise BadInput(
            "This model's neurons are spread over experts or quantised, so they have no write vectors and cannot be "
            "patched. Use a dense model with unquantised weights."
        )
    return counts[block]


@stage(Arrays, role="prepare", cache=True)
def neuron_writes(ctx: StageContext, folder: Path, model: Model, block: int) -> Result:
    """The vector that each neuron adds to the residual stream, for a block that `neurons_in` accepts."""
    writes = model.engine(ctx).layout.neuron_writes(block)
    assert writes is not None
    return keep(folder, writes=writes.cpu().numpy())
