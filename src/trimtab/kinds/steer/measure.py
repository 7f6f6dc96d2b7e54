"""The defaults that follow from the data's own replies: the length of replies, the scorer and its orientation."""

import math
from pathlib import Path

import numpy as np

from trimtab.core.errors import BadInput
from trimtab.core.result import Result
from trimtab.data.examples import first_cases
from trimtab.kinds.steer.sides import LabelledReplies, replies_of_the_data
from trimtab.kinds.steer.spec import FEWEST_REPLY_TOKENS, MOST_REPLY_TOKENS, Steer
from trimtab.methods.scorers.fitted import FittedScorer, ReplyClassifier
from trimtab.methods.scorers.length import Length
from trimtab.model.tokens import Encoder
from trimtab.stages.arrays import Arrays, keep
from trimtab.stages.model import Model
from trimtab.stages.sets import SelectSplit, TrainSplit
from trimtab.stages.stage import stage
from trimtab.stages.stage_context import StageContext

_REPLIES_OF_EACH_SIDE = 2000
_PERCENTILE_THAT_FITS = 95
_TOKEN_STEP = 16
_LEAST_ACCURACY = 0.75
_CHECKED_ONE_GROUP_IN = 4

_NAME_A_BEHAVIOUR = (
    "Say how to measure it in `steer.behaviour`: with `phrases`, `regex`, `length`, a `classifier` or a `judge`"
)


class ScorerCheck(Result):
    """How well the fitted scorer tells apart replies that it was not fitted on."""

    accuracy: float
    """The mean of its accuracies on the two sides."""
    replies: int


class MeasureResult(Result):
    reply_tokens: int
    check: ScorerCheck | None
    """None where no scorer was fitted."""
    orientation: int = 1
    """-1 where the behaviour is a length, and the data's positive replies are the shorter ones."""


class BehaviourMeasure(Arrays):
    result: MeasureResult

    @property
    def scorer(self) -> FittedScorer | None:
        if self.result.check is None:
            return None
        classifier = ReplyClassifier(self["weights"], float(self["intercept"][0]), float(self["length_centre"][0]))
        return FittedScorer(identity=self.files[self.file], classifier=classifier)

    def as_tested(self) -> None:
        """It measures the edit, and is not itself put to the test."""
        return


def _reply_tokens_for(replies: LabelledReplies, encoder: Encoder, room: int) -> int:
    """A length that holds nearly all replies of either side, as far as the context has room."""
    if not replies.examples:
        return FEWEST_REPLY_TOKENS
    lengths = np.array([len(encoder.text_ids(text)) for text in replies.texts])
    longer_side = max(np.percentile(lengths[replies.labels == label], _PERCENTILE_THAT_FITS) for label in (True, False))
    rounded_up = _TOKEN_STEP * math.ceil(longer_side / _TOKEN_STEP)
    return max(FEWEST_REPLY_TOKENS, min(rounded_up, MOST_REPLY_TOKENS, room))


def _orientation(replies: LabelledReplies, length: Length | None) -> int:
    if not (length and replies.examples):
        return 1
    lengths = np.array([length.of(text) for text in replies.texts])
    return -1 if lengths[replies.labels].mean() < lengths[~replies.labels].mean() else 1


def _to_fit_and_to_check(train: TrainSplit | None, select: SelectSplit) -> tuple[LabelledReplies, LabelledReplies]:
    """The train and the select split's replies. Where only one split has any, some of its groups are set aside."""
    in_train, in_select = (LabelledReplies.of(split, _REPLIES_OF_EACH_SIDE) for split in (train, select))
    if in_train.has_both_sides and in_select.has_both_sides:
        return in_train, in_select
    examples = (in_train if in_train.has_both_sides else in_select).examples
    set_aside = set(sorted({example.group for example in examples})[::_CHECKED_ONE_GROUP_IN])
    return (
        LabelledReplies([example for example in examples if example.group not in set_aside]),
        LabelledReplies([example for example in examples if example.group in set_aside]),
    )


def _cut(replies: LabelledReplies, encoder: Encoder, tokens: int) -> list[str]:
    """The replies, cut where generated ones will be."""
    encoded = [(text, encoder.text_ids(text)) for text in replies.texts]
    return [text if len(ids) <= tokens else encoder.decode(ids[:tokens]) for text, ids in encoded]


def _fit_a_scorer(
    folder: Path, train: TrainSplit | None, select: SelectSplit, encoder: Encoder, tokens: int
) -> ScorerCheck:
    to_fit, to_check = _to_fit_and_to_check(train, select)
    if not to_check.examples:
        raise BadInput(
            f"The data has no positive and negative replies to learn the behaviour from. {_NAME_A_BEHAVIOUR}. "
            "If a column beside `prompt` and `label` does hold replies, name it under `text`."
        )
    if not (to_fit.has_both_sides and to_check.has_both_sides):
        raise BadInput(
            f"The data has too few positive and negative replies to learn the behaviour from. {_NAME_A_BEHAVIOUR}."
        )
    classifier = ReplyClassifier.fit(_cut(to_fit, encoder, tokens), to_fit.labels)
    is_right = classifier.is_positive(_cut(to_check, encoder, tokens)) == to_check.labels
    accuracy = float(np.mean([is_right[to_check.labels == label].mean() for label in (True, False)]))
    if accuracy < _LEAST_ACCURACY:
        raise BadInput(
            f"The positive and negative replies cannot be told apart by their wording and length, in their first "
            f"{tokens} tokens. A scorer that was fitted to them is right on {accuracy:.0%} of {len(is_right)} others, "
            f"and it takes {_LEAST_ACCURACY:.0%}. {_NAME_A_BEHAVIOUR}, or with `logprob` to score the given replies "
            "and no generated text."
        )
    keep(
        folder,
        weights=classifier.weights,
        intercept=np.array([classifier.intercept]),
        length_centre=np.array([classifier.length_centre]),
    )
    return ScorerCheck(accuracy=accuracy, replies=len(is_right))


@stage(BehaviourMeasure, role="fit")
def behaviour_measure(
    ctx: StageContext,
    folder: Path,
    model: Model,
    train: TrainSplit | None,
    select: SelectSplit,
    reply_tokens: int | None,
    needs_a_scorer: bool,
    length: Length | None,
) -> MeasureResult:
    """Work out what the study leaves to its data. It needs the model's tokenizer, and not its weights.

    `length` is the study's scorer, if that is a length and the directions come from the data.
    """
    encoder = model.encoder(ctx)
    replies = replies_of_the_data(train, select, _REPLIES_OF_EACH_SIDE)
    if reply_tokens is None:
        cases = first_cases(select.rows, label=False) + first_cases(select.rows, label=True)
        longest_prompt = max(len(encoder.encode(case.prompt)) for case in cases)
        # Held-out prompts may be longer than any of these, so half of what is left is kept for them.
        reply_tokens = _reply_tokens_for(replies, encoder, (model.result.context - longest_prompt) // 2)
    has_own_scorer = select.result.answers  # Letters, and Yes and No, are scored by their probability.
    check = None
    if needs_a_scorer and not has_own_scorer:
        check = _fit_a_scorer(folder, train, select, encoder, reply_tokens)
    return MeasureResult(reply_tokens=reply_tokens, check=check, orientation=_orientation(replies, length))


def orientation_of(measure: BehaviourMeasure) -> int:
    return measure.result.orientation


def with_defaults(steer: Steer, measure: BehaviourMeasure) -> Steer:
    """The section, with the reply length and the scorer that follow from its data."""
    sizes = steer.sizes.model_copy(update={"reply_tokens": measure.result.reply_tokens})
    return steer.model_copy(update={"sizes": sizes, "behaviour": steer.behaviour or measure.scorer})


def with_defaults_if_known(steer: Steer, measure: BehaviourMeasure | None) -> Steer:
    """For a section that names its scorer, and so can be checked while its data or its model is not to be had."""
    return with_defaults(steer, measure) if measure else steer
