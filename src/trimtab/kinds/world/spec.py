"""The `world` section of a study."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from trimtab.core.spec import Layers, Name, OneOrMany, Spec
from trimtab.data.spec import Shares, Source
from trimtab.train.spec import Pretraining

MINE_OR_THEIRS, BLACK_OR_WHITE = "mine_or_theirs", "black_or_white"


class SequenceSource(Source):
    """Sequences of steps, with the state of the world after each step."""

    steps: str | None = None
    """The column that lists each sequence's steps."""
    group: str | None = None
    """The column whose rows must share a split. With none, a group is the copies and near copies of a sequence."""
    near_copies: Literal["group", "keep"] = "group"
    """With `keep`, sequences that differ in a word count as unrelated, and may fall in different splits."""
    split: str | None = None
    """The column of your own splits: `train`, `select` and `heldout`."""
    shares: Shares = Shares()
    """The size of each split."""


class Othello(Spec):
    """Random legal games of Othello. Each square is labelled as `mine_or_theirs`, and as `black_or_white`."""

    size: Literal[4, 6, 8] = 6
    """The squares along one side of the board."""
    games: int = Field(2000, ge=50, le=20_000)
    """How many are labelled, over all three splits."""
    training_games: int = Field(160_000, ge=1, le=2_000_000)
    """How many an untrained model is trained on. None of them is a select or held-out game."""
    seed: int = Field(0, ge=0)
    """Of the games."""


class World(Spec):
    """Probes that read many labels at each step of a sequence, and an edit that changes one of the labels."""

    sequences: SequenceSource | None = None
    othello: Othello | None = None
    """In place of `sequences`."""
    labels: Name = "state"
    """The labelling that is put to the test."""
    rivals: OneOrMany[Name] | None = Field(None, max_length=8)
    """Other labellings of the same state, which the model should hold less plainly."""
    unscored: OneOrMany[Annotated[str, Field(coerce_numbers_to_str=True)]] | None = None
    """Labels that are too easy to count toward accuracy, such as `empty`. A probe then chooses among the others."""
    layers: Layers | None = None
    """Where to probe and edit. By default, up to 8 layers at even distances."""
    most_steps: int = Field(40_000, ge=100)
    """The most steps of each split that are read. Their activations are held in memory."""
    most_changes: int = Field(400, ge=10)
    """The most changes that the edit is tested on. It is chosen on at most half as many."""
    strengths: OneOrMany[Annotated[float, Field(gt=0)]] = Field((0.05, 0.1, 0.2, 0.4, 0.8, 1.6), max_length=16)
    """The lengths to try for the edit at each layer, as shares of the median residual norm there."""
    placebos: int = Field(19, ge=19, le=199)
    """How many random directions get the same search as the edit."""
    least_valid: float | None = Field(None, gt=0, lt=1)
    """The share of the model's predictions that must be valid next steps. By default, it is only reported."""
    training: Pretraining = Pretraining()
    """For a model that is `untrained`."""

    @model_validator(mode="after")
    def _names_its_labellings(self) -> Self:
        if (self.sequences is None) == (self.othello is None):
            raise ValueError("give either `sequences` or `othello`")
        if len(set(self.labellings)) < len(self.labellings):
            raise ValueError("`labels` and `rivals` must name each labelling once")
        if self.othello and not set(self.labellings) <= {MINE_OR_THEIRS, BLACK_OR_WHITE}:
            raise ValueError(f"with `othello`, `labels` and `rivals` must be {MINE_OR_THEIRS} or {BLACK_OR_WHITE}")
        return self

    @property
    def labellings(self) -> tuple[str, ...]:
        """The one that is put to the test, and then its rivals."""
        return (self.labels, *(self.rivals or ()))
