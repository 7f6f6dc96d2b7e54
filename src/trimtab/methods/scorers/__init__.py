"""Ways to measure a behaviour. Importing a scorer's module registers it."""

from trimtab.methods.scorers import axbench, classifier, judge, length, pairs, patterns
from trimtab.methods.scorers.base import SCORERS, AnyScorer, Exchange, PairScorer, Scorer, TextScorer, Tools

__all__ = [
    "SCORERS",
    "AnyScorer",
    "Exchange",
    "PairScorer",
    "Scorer",
    "TextScorer",
    "Tools",
    "axbench",
    "classifier",
    "judge",
    "length",
    "pairs",
    "patterns",
]
