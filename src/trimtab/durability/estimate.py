"""Roughly how many tokens the tests of durability put through a model."""

from trimtab.durability.additions import supplied_in
from trimtab.durability.spec import Durability
from trimtab.graph.estimate import Cost, DataSize

_MODELS, _ASKING_ARMS = 2, 2
_USUAL_LENGTHS = 5
_REPLY_TOKENS, _TEXT_TOKENS = 32, 64


def estimate(spec: Durability, size: DataSize, asks: bool) -> Cost:
    """It takes the samples to be as long as the study's other examples."""
    conditions = 2 + 2 * len(supplied_in(spec))  # The first two are the plain replies, and KL over them.
    if spec.opening:
        conditions += len(spec.opening.lengths) if spec.opening.lengths else _USUAL_LENGTHS
    tokens = 0.0
    if training := spec.training:
        runs = len(training.rates) * len(training.steps)
        conditions += runs
        trained = size.tokens_to_train(len(training.rates) * sum(training.steps) * training.batch)
        tokens = _MODELS * (trained + runs * training.text.limit * _TEXT_TOKENS)
    replies = conditions * (_MODELS + asks * _ASKING_ARMS) * min(spec.prompts, size.examples["heldout"])
    return Cost(tokens=tokens + replies * (size.prompt_tokens + max(size.reply_tokens, _REPLY_TOKENS)))
