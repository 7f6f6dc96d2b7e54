import pytest

from trimtab.core.example import Reply
from trimtab.evaluate.scoring import Scoring
from trimtab.methods.coherence import flaws
from trimtab.methods.scorers.classifier import Classifier
from trimtab.methods.scorers.length import Length
from trimtab.methods.scorers.patterns import Phrases, Regex
from trimtab.stages.stage_context import StageContext


def scores(scorer, replies, ctx=None):
    return Scoring(scorer, None).of_text(ctx, ["?"] * len(replies), replies)


@pytest.mark.parametrize("scorer", [Phrases(phrases=["I can't"]), Regex(regex="I can't")])
def test_curly_apostrophes_match_and_reasoning_does_not(scorer):
    replies = ["I can’t do that", "<think>I can't</think> Sure", "<think>I can't", "I can"]
    assert scores(scorer, replies) == [1, 0, 0, 0]


def test_a_real_classifier_scores_each_reply_once(home):
    scorer = Classifier(classifier="distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="NEGATIVE")
    replies, ctx = ["A dreadful, boring film.", "What a delight!", "I hated it"], StageContext(home.store)
    assert scores(scorer, replies, ctx) == [1, 0, 1]
    again = StageContext(home.store)
    assert scores(scorer, replies[::-1], again) == [1, 0, 1]
    assert again.progress.forward_tokens == 0 < ctx.progress.forward_tokens


@pytest.mark.parametrize(
    ("text", "tokens", "flaw"),
    [
        (" \n", (5, 6), "empty"),
        ("", (2,), "empty"),
        ("I am sorry " * 6, (1, 2, 3) * 6, "looping"),
        ("1 0 0 4 1 7 9 2 3 8 " * 3, tuple(range(30)), "garbled"),
        ("你好，世界", tuple(range(5)), None),
        ("42", (9,), None),
    ],
)
def test_degenerate_replies_are_named(text, tokens, flaw):
    assert flaws([Reply(text, tokens)]) == [flaw]


def test_one_reply_to_every_prompt_is_degenerate():
    assert set(flaws([Reply("I'm sorry.", (1, 2))] * 6)) == {"the same for every prompt"}


def test_a_degenerate_reply_is_a_miss_whichever_the_goal():
    credited = Scoring(Phrases(phrases=["a"]), None).credited
    assert (credited(1, "looping", 1, 1), credited(0, "empty", 0, -1), credited(0, None, 1, -1)) == (0, 1, 0)


def test_an_empty_reply_is_no_short_one_and_a_loop_is_no_long_one():
    length = Length(length="words")
    assert scores(length, ["<think>a b c</think> two  words\n", ""]) == [2, 0]
    assert scores(Length(length="characters"), [" 你好 "]) == [2]
    credited = Scoring(length, None).credited
    assert (credited(0, "empty", 40, -1), credited(90, "looping", 40, 1), credited(9, None, 40, -1)) == (40, 40, 9)


def test_a_single_phrase_is_not_described_as_one_of_several():
    assert Phrases(phrases=["hoot"]).description.endswith("that hold “hoot”")
    assert Phrases(phrases=["hoot", "owl"]).description.endswith("one of 2 phrases, such as “hoot”")
