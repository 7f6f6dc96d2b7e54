"""The draw of an evaluation: the seed and the number of its random controls, such as placebos or permutations.

Another draw can give the same choice another verdict, so the held-out log counts each one as a try. The draw is read
from a stage's arguments, so that no stage has to report it.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from trimtab.core.artifact import Artifact, Draw, Recipe

_NAMES = ("seed", "permutations", "placebos", "random")
"""What an argument, or a field of one, is called if it belongs to the draw."""


def _named_in(arguments: Mapping[str, Any]) -> dict[str, int]:
    settings = [value for value in arguments.values() if isinstance(value, dict)]
    return {name: one[name] for one in (*settings, arguments) for name in _NAMES if type(one.get(name)) is int}


def _draw_behind(fit: Artifact) -> dict[str, int]:
    """A fit that is a mere control may give its number as `count`, which then goes by the name of its stage."""
    arguments = fit.record["arguments"]
    draw = _named_in(arguments)
    if type(arguments.get("count")) is int and fit.as_tested() is None:
        draw[fit.record["stage"]] = arguments["count"]
    return draw


def draw_of(recipe: Recipe, fits: Iterable[Artifact]) -> Draw:
    """The draw of a call, from its own arguments and from those that its fitted inputs were made with."""
    draw: dict[str, int] = {}
    for fit in fits:
        draw |= _draw_behind(fit)
    return draw | _named_in(recipe.description["arguments"])


def are_one_draw(one: Draw, other: Draw) -> bool:
    """Whether two draws agree in all that both state. The stages of one run may each know only a part of its draw."""
    return all(one[name] == other[name] for name in one.keys() & other.keys())
