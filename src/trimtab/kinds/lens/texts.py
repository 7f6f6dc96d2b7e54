"""The tokens that a lens is trained and tested on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.evaluate.probe_dataset import to_predict
from trimtab.model.tokens import Tokens
from trimtab.stages.model import Model
from trimtab.stages.sets import Split
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

if TYPE_CHECKING:
    from torch import Tensor

_TOKENS_PER_TEXT = 64


@dataclass(frozen=True)
class LensTexts:
    sequences: list[Tokens]
    groups: list[str]
    """The group of each token that is predicted, which is every token but a sequence's first."""

    def states(self, ctx: StageContext, model: Model) -> "Tensor":
        """The residual stream at those tokens, as layers by tokens by width."""
        from trimtab.backends.exact.lenses import token_states

        return token_states(model.engine(ctx), self.sequences)


def lens_texts(ctx: StageContext, model: Model, split: Split, budget: int) -> LensTexts:
    """About `budget` tokens from the start of a split, with only the first few from each text."""
    encoder = model.encoder(ctx)
    group_of: dict[Tokens, str] = {}
    for example in split.examples:
        whole = encoder.scored(*to_predict(example))
        opening = replace(whole, ids=whole.ids[: _TOKENS_PER_TEXT + 1], masked=())
        if opening not in group_of:
            group_of[opening] = example.group
            budget -= len(opening) - 1
        if budget <= 0:
            break
    groups = [group for tokens, group in group_of.items() for _ in tokens.ids[1:]]
    if len(groups) < 2:
        raise BadInput(f"The texts of the {split.result.split} split are too short for a lens.")
    return LensTexts(list(group_of), groups)


class TokenCount(Result):
    tokens: int


@stage(role="prepare", cache=True)
def lens_tokens(ctx: StageContext, folder: Path, model: Model, split: Split, budget: int) -> TokenCount:
    """Refuse a split with too few tokens. This is a stage so that a cached run need not load the tokenizer."""
    return TokenCount(tokens=len(lens_texts(ctx, model, split, budget).groups))
