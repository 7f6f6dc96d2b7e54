import pytest
import tiny
from tokenizers import decoders

from trimtab.backends.exact.capture import spans
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt, Reply
from trimtab.methods.coherence import flaws, visible
from trimtab.model.spec import Reading
from trimtab.model.tokens import Encoder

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


@pytest.mark.parametrize("on_system", ["{{ raise_exception('No system role') }}", ""])
def test_where_a_template_rejects_or_drops_a_system_prompt_it_opens_the_users_turn(on_system):
    template = "{% for m in messages %}{% if m.role == 'system' %}" + on_system + "{% else %}[{{ m.content }}]"
    encoder = Encoder(tiny.tokenizer(template + "{% endif %}{% endfor %}"), "w1")
    assert (encoder.render(Prompt("w2")), encoder.has_system_role) == ("[w1\n\nw2]", False)


def test_a_template_that_rejects_every_conversation_is_a_plain_error():
    with pytest.raises(BadInput, match="user turns: Never"):
        Encoder(tiny.tokenizer("{{ raise_exception('Never') }}")).render(Prompt("w2"))


@pytest.mark.parametrize("ending", ["<think>\n", "{{ '<think>' if enable_thinking else '<think></think>' }}"])
def test_thinking_is_off_unless_asked_for_and_a_given_reply_is_never_read_inside_it(ending):
    tokenizer = tiny.tokenizer("{{ messages[0].content }} " + ending)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=True)
    off, on = Encoder(tokenizer), Encoder(tokenizer, thinking=True)
    assert off.render(Prompt("w1")).rstrip().endswith("</think>")
    assert on.encode(Prompt("w1"), "sorry") == off.encode(Prompt("w1"), "sorry")
    prompt, ids = on.encode(Prompt("w1")), tokenizer.convert_tokens_to_ids(["sorry", "</think>", "sure", "</s>"])
    cut, whole = (Reply(on.reply_text(prompt, own), own) for own in (tuple(ids[:1]), tuple(ids)))
    assert flaws([cut, whole]) == ["truncated while thinking", None]
    assert visible(whole.text).strip() == "sure"


def test_channels_of_reasoning_are_hidden_too():
    tokenizer = tiny.tokenizer("{{ messages[0].content }}<|start|>assistant")
    tokenizer.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"], special_tokens=True)
    tokenizer.add_tokens(["analysis", "final", "assistant"])
    tokenizer.backend_tokenizer.decoder = decoders.Fuse()
    assert Encoder(tokenizer).render(Prompt("w1")).endswith("<|channel|>final<|message|>")
    text = "<|channel|>analysis<|message|>sorry<|end|><|start|>assistant<|channel|>final<|message|>sure</s>"
    on = Encoder(tokenizer, thinking=True)
    assert on.reply_text(on.encode(Prompt("w1")), tuple(tokenizer.encode(text)[1:])) == "<think>sorry</think>sure"


def test_the_answer_is_read_at_the_token_where_the_replies_differ():
    encoder = Encoder(tiny.tokenizer())
    own, other = (encoder.encode(Prompt("w1"), f"w2 {letter} w3") for letter in ("(A)", "(B)"))
    ((index,),) = spans(own, Reading(pool="answer"), other)
    assert encoder.decode(own.ids[index : index + 1]) == "(A)"
