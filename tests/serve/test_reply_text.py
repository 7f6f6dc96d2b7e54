"""The pieces of a streamed reply add up to the whole reply's text."""

import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from trimtab.model.tokens import Encoder, Tokens
from trimtab.serve.reply_text import ReplyText

PROMPT = Tokens((1,), 1)


def bytewise(special=()):
    """Each byte is a token, so that characters, stop texts and markers all come in pieces."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return Encoder(transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer))


def pieces_of(encoder, text, stops=()):
    reply, pieces = ReplyText(encoder, PROMPT, stops), []
    for token in encoder.text_ids(text):
        reply.add(token)
        pieces.append(reply.take())
        if reply.stopped:
            break
    return [*pieces, reply.take(ended=True)]


def test_a_long_reply_comes_in_whole_characters_with_other_models_tags_rewritten():
    words = random.Random(0).choices(
        ["naïve ", "日本語", "🙂", "\n", "<b>", "[1] ", "[THINK]", "a < b ", "</seed:think>"], k=200
    )
    encoder, text = bytewise(), "".join(words)
    pieces = pieces_of(encoder, text)
    assert "".join(pieces) == encoder.reply_text(PROMPT, encoder.text_ids(text)) != text
    assert max(map(len, pieces)) < 20


def test_no_part_of_a_models_own_marker_is_sent():
    encoder = bytewise(["<|channel>", "<channel|>"])
    assert (
        "".join(pieces_of(encoder, "<|channel>thoughtHm, two.<channel|>It is two."))
        == "<think>Hm, two.</think>It is two."
    )


@pytest.mark.parametrize(
    ("stops", "sent"), [(["END"], "EN, ENEN"), (["never", ", E"], "EN"), (["ENDING"], "EN, ENENEND it"), (["E"], "")]
)
def test_a_reply_ends_before_its_first_stop_text(stops, sent):
    assert "".join(pieces_of(bytewise(), "EN, ENENEND it", stops)) == sent
