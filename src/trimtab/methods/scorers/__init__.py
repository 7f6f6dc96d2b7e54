"""Ways to measure a behaviour. Importing a scorer's module registers it."""

from trimtab.methods.scorers import classifier, judge, pairs, patterns
from trimtab.methods.scorers.base import SCORERS, AnyScorer, Exchange, PairScorer, Scorer, TextScorer, Tools

__all__ = [
    "SCORERS",
    "AnyScorer",
    "Exchange",
    "PairScorer",
    "Scorer",
    "TextScorer",
    "Tools",
    "classifier",
    "judge",
    "pairs",
    "patterns",
]
