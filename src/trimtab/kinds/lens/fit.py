"""Train a tuned lens: for each layer, an affine map after which the output head gives the model's final prediction."""

from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.core.artifact import Artifact, Tested
from trimtab.core.hashing import digest
from trimtab.kinds.lens.texts import TokenCount, lens_texts
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from torch import Tensor

_FILE = "lens.safetensors"


class TunedLens(Artifact):
    result: TokenCount

    @property
    def translators(self) -> dict[int, "Tensor"]:
        """The affine map of each layer."""
        from safetensors.torch import load_file

        return {int(layer): translator for layer, translator in load_file(self.folder / _FILE).items()}

    def as_tested(self) -> Tested:
        """Training for other `steps` is another try, even if the select split then keeps the same candidates."""
        return Tested("tuned lens", digest([self.identity, self.record["arguments"]["steps"]]))


@stage(TunedLens, role="fit")
def tuned_lens(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit,
    select: SelectSplit,
    train_tokens: int,
    select_tokens: int,
    steps: int,
    seed: int,
) -> TokenCount:
    """Training gives a few candidates for each layer, and the one with the least KL on the select split is kept."""
    from safetensors.torch import save_file

    from trimtab.backends.exact.lenses import layer_groups, lens_kls, train_translators

    engine = model.engine(ctx)
    training = lens_texts(ctx, model, train, train_tokens).states(ctx, model)
    choosing = lens_texts(ctx, model, select, select_tokens).states(ctx, model)
    translators = {}
    for layers in ctx.progress.track(layer_groups(model.depth), "Training lenses"):
        candidates = train_translators(engine, [training[layer] for layer in layers], training[-1], steps, seed)
        lenses = [(choosing[layer], one) for layer, own in zip(layers, candidates, strict=True) for one in own]
        kls = lens_kls(engine, lenses, choosing[-1]).mean(axis=1).reshape(len(layers), -1)
        for layer, own, own_kls in zip(layers, candidates, kls, strict=True):
            translators[str(layer)] = own[own_kls.argmin()]
    save_file(translators, folder / _FILE)
    return TokenCount(tokens=training.shape[1])
