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

    from trimtab.backends.exact.lenses import lens_kl, train_translator

    engine = model.engine(ctx)
    training = lens_texts(ctx, model, train, train_tokens).states(ctx, model)
    choosing = lens_texts(ctx, model, select, select_tokens).states(ctx, model)
    translators = {}
    for layer in ctx.progress.track(range(model.depth), "Training lenses"):
        candidates = list(train_translator(engine, training[layer], training[-1], steps, seed))
        kls = [lens_kl(engine, choosing[layer], choosing[-1], candidate).mean() for candidate in candidates]
        translators[str(layer)] = candidates[kls.index(min(kls))]
    save_file(translators, folder / _FILE)
    return TokenCount(tokens=training.shape[1])
