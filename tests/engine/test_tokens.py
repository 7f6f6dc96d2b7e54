import pytest
import tiny

from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.engine.capture import spans
from trimtab.engine.spec import Reading
from trimtab.engine.tokens import Encoder

WITHOUT_BOS = tiny.TEMPLATE.replace("{{ bos_token }}", "")


@pytest.mark.parametrize(
    ("template", "adds_bos", "chat", "count"),
    [
        (tiny.TEMPLATE, True, True, 1),
        (tiny.TEMPLATE, False, True, 1),
        (WITHOUT_BOS, False, True, 0),
        (None, True, True, 1),
        (None, False, True, 0),
        (tiny.TEMPLATE, True, False, 1),
        (tiny.TEMPLATE, False, False, 0),
    ],
)
def test_bos_is_neither_doubled_nor_invented(template, adds_bos, chat, count):
    tokens = Encoder(tiny.tokenizer(template, adds_bos)).encode(Prompt("w1 w2", chat), "w3")
    assert tokens.ids.count(1) == count
    assert len(tokens.reply) == 1


def test_a_template_that_prints_the_date_gives_a_fixed_one():
    encoder = Encoder(tiny.tokenizer("{{ strftime_now('%Y-%m-%d, %b') }}"))
    assert encoder.render(Prompt("w1")) == "2025-01-01, Jan"


def test_a_template_with_no_system_role_is_a_plain_error():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
    with pytest.raises(BadInput, match="system and user turns: No system role"):
        Encoder(tiny.tokenizer(strict), "w1").render(Prompt("w2"))


def test_the_answer_is_read_at_the_token_where_the_replies_differ():
    encoder = Encoder(tiny.tokenizer())
    own, other = (encoder.encode(Prompt("w1"), f"w2 {letter} w3") for letter in ("(A)", "(B)"))
    ((index,),) = spans(own, Reading(pool="answer"), other)
    assert encoder.decode(own.ids[index : index + 1]) == "(A)"
