"""Thin Dagster assets, a file for each stage. Importing a file adds its steps to every study's graph."""

from trimtab.assets import (
    choosing,
    data,
    evaluating,
    fitting,
    given,
    levers,
    monitoring,
    persona,
    preconditions,
    probing,
    reporting,
)

__all__ = [
    "choosing",
    "data",
    "evaluating",
    "fitting",
    "given",
    "levers",
    "monitoring",
    "persona",
    "preconditions",
    "probing",
    "reporting",
]
