"""The `circle` section of a study."""

from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator

from trimtab.core.bundled import BUNDLED_DATA
from trimtab.core.spec import Layers, Name, Spec, Words
from trimtab.data.spec import RowSource
from trimtab.methods.orders import Shape
from trimtab.stats.verdict import SIGNIFICANCE

Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), Field(coerce_numbers_to_str=True)]
LabelList = Annotated[tuple[Label, ...], Field(min_length=2, max_length=100)]


def _refuse_repeats(labels: tuple[str, ...], key: str) -> None:
    if repeated := [label for index, label in enumerate(labels) if label in labels[:index]]:
        raise ValueError(f"`{key}` holds {repeated[0]!r} twice")


class Turning(Spec):
    """An edit that turns each label round the circle, and a question that shows whether the model follows."""

    question: Words
    """Text that is put after each example, and that the model should continue with a label."""
    offset: int
    """How many places after the example's own label the right answer is. It is 1 for `The next day, on`."""
    steps: int | None = None
    """How many places the edit turns a label forward. By default, half way round, rounded down."""
    layer: int | None = Field(None, ge=0)
    """Where the edit acts. By default, at the layer of the chosen plane."""
    placebos: int = Field(19, ge=19, le=999)
    """The number of random planes that get the same edit."""
    examples: int = Field(256, ge=10)
    """The most held-out examples that the question is asked of."""
    kl_budget: float = Field(0.1, gt=0)
    """The most mean KL that the edit may cause on the replies to `neutral`."""
    neutral: RowSource = RowSource(path=BUNDLED_DATA / "neutral.csv")
    """Prompts that KL is measured on. By default, 200 bundled ones."""


class Circle(Spec):
    """Find a plane in which the labels lie on a circle, and test whether they stand in a given order there."""

    order: LabelList
    """Every label of the data, in order. The plane is found without it."""
    cyclic: bool = True
    """Whether the first label follows the last. If not, the labels are fitted to a line that may bend."""
    layers: Layers | None = None
    """The layers that the plane may be chosen from. By default, those from 20% to 80% of the depth."""
    smallest_fit: float = Field(0.5, ge=0, le=1)
    """The least share of the held-out examples' variance in the plane that the order must explain."""
    permutations: int = Field(9999, ge=99, le=99_999)
    """The most other orders to compare with. If there are no more than this, every one is tried."""
    unordered: dict[Name, LabelList] = Field(default_factory=dict, max_length=20)
    """Control words that have no order, by a name for each list. A list takes the labels' place in the same texts."""
    turn: Turning | None = None

    @property
    def shape(self) -> Shape:
        return Shape(len(self.order), self.cyclic)

    @property
    def steps(self) -> int:
        """The places that the edit turns a label by, from 1 to one fewer than the labels."""
        given = self.turn.steps if self.turn else None
        return len(self.order) // 2 if given is None else given % len(self.order)

    @model_validator(mode="after")
    def _the_order_can_be_tested(self) -> Self:
        _refuse_repeats(self.order, "order")
        if self.shape.distinct_orders * SIGNIFICANCE < 1:
            raise ValueError(
                f"{len(self.order)} labels have too few orders for one to stand out. It takes 6 labels for a circle, "
                "and 5 with `cyclic: false`"
            )
        for name, words in self.unordered.items():
            _refuse_repeats(words, f"unordered.{name}")
            if len(words) != len(self.order):
                raise ValueError(f"`unordered.{name}` has {len(words)} words, and needs one for each label of `order`")
        if self.turn and not self.cyclic:
            raise ValueError("only a circle can be turned, so `turn` cannot go with `cyclic: false`")
        if self.steps == 0:
            raise ValueError("`turn.steps` goes the whole way round the circle, which changes nothing")
        return self
