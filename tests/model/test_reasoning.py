"""Reasoning is told from the answer, and written, in each model's own form."""

from itertools import pairwise

import pytest
import spelling

from trimtab.backends.exact.capture import spans
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.generation import generate
from trimtab.backends.exact.watching import watched
from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt, Reply
from trimtab.methods.coherence import flaws, visible
from trimtab.model.spec import Reading
from trimtab.model.tokens import Encoder

QUESTION, ASKED = Prompt("Ready?"), "<|user|>Ready?<|end|><|assistant|>"
REASONED = "<think>\nLook.\n</think>\n\nYes"
THINK, CHANNELS = ["<think>", "</think>"], ["<|start|>", "<|channel|>", "<|message|>"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>"
    "{{ m.content }}<|end|>{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
# It takes reasoning as a field, writes it between words that are no tags, and keeps it in the last turn alone.
OWN_WORDS = spelling.USUAL.replace(
    "{{ m.content }}",
    "{% if m.reasoning_content and loop.last %}(aside) {{ m.reasoning_content }} (aloud) {% endif %}{{ m.content }}",
)
# Its switch changes the start of the conversation as well as its end.
SWITCHED = "{{ '<|system|>Reason.<|end|>' if enable_thinking }}" + spelling.opening_with(
    "{{ '' if enable_thinking else '<think></think>' }}"
)


def shown(encoder, reply, prompt=QUESTION):
    return encoder.decode(encoder.encode(prompt, reply).ids, special=True)


def written(encoder, text):
    ids = tuple(encoder.tokenizer.encode(text, add_special_tokens=False))
    return Reply(encoder.reply_text(encoder.encode(QUESTION), ids), ids)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("kind", ["special", "plain", "named by the template"])
@pytest.mark.parametrize(
    "markers",
    [
        ("[THINK]", "[/THINK]"),
        ("<seed:think>", "</seed:think>"),
        ("<thought>", "</thought>"),
        ("<|START_THINKING|>", "<|END_THINKING|>"),
        ("<|channel>thought", "<channel|>"),
    ],
    ids=lambda markers: markers[0],
)
def test_scorers_see_only_what_follows_the_reasoning(markers, kind, thinking):
    opening, closing = markers
    tokens = {kind: markers} if kind in ("special", "plain") else {}
    template = spelling.USUAL if tokens else f"Reason between {opening} and {closing}." + spelling.USUAL
    encoder = Encoder(spelling.byte_tokenizer(template, **tokens), thinking=thinking)
    whole, cut = written(encoder, f"{opening}sorry{closing}sure<|end|>"), written(encoder, f"{opening}sorry")
    assert (visible(whole.text), visible(cut.text)) == ("sure", "")
    assert flaws([whole, cut]) == [None, "truncated while thinking"]


@pytest.mark.parametrize("kind", ["special", "plain", "no tokens"])
@pytest.mark.parametrize(("opening", "closing"), [("[THINK]", "[/THINK]"), ("<mm:think>", "</mm:think>")])
def test_a_block_that_the_template_opens_is_reasoning_and_is_closed_when_thinking_is_off(opening, closing, kind):
    tokens = {} if kind == "no tokens" else {kind: [opening, closing]}
    tokenizer = spelling.byte_tokenizer(spelling.opening_with(f"{opening}\n"), **tokens)
    on, off = Encoder(tokenizer, thinking=True), Encoder(tokenizer)
    whole, cut = written(on, f"sorry{closing}sure"), written(on, "sorry")
    assert whole.text == "<think>sorry</think>sure"
    assert flaws([whole, cut]) == [None, "truncated while thinking"]
    assert off.render(QUESTION) == f"{ASKED}{opening}\n\n{closing}\n\n"
    assert written(off, "sure").text == "sure"


def test_a_generated_reply_has_the_standard_markers():
    tokenizer = spelling.byte_tokenizer(special=["[THINK]", "[/THINK]"], plain=["sorry ", "sure"])
    script = tokenizer.convert_tokens_to_ids(["<|assistant|>", "[THINK]", "sorry ", "[/THINK]", "sure", "<|end|>"])
    model = spelling.model(tokenizer)
    for coordinate, (token, following) in enumerate(pairwise(script)):
        model.get_input_embeddings().weight[token, coordinate] = 1000
        model.get_output_embeddings().weight[following, coordinate] = 10
    engine = Engine(model, Encoder(tokenizer, thinking=True))
    ((reply,),) = generate(engine, [engine.encoder.encode(QUESTION)], [ORIGINAL], 8)
    assert reply.text == "<think>sorry </think>sure"


def test_reasoning_in_a_stored_reply_is_hidden_without_its_model():
    assert [visible(f"{a}sorry{b}sure") for a, b in (("[THINK]", "[/THINK]"), ("<mm:think>", "</mm:think>"))] == [
        "sure"
    ] * 2


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("reply", [REASONED, REASONED.removeprefix("<think>\n")])
@pytest.mark.parametrize(
    ("template", "special", "expected"),
    [
        (spelling.opening_with("<think>\n"), THINK, f"{ASKED}<think>\nLook.\n</think>\n\nYes"),
        (spelling.opening_with("[THINK]"), ["[THINK]", "[/THINK]"], f"{ASKED}[THINK]Look.[/THINK]Yes"),
        (spelling.USUAL, ["[THINK]", "[/THINK]"], f"{ASKED}[THINK]Look.[/THINK]Yes"),
        (HARMONY, CHANNELS, f"<|start|>user<|message|>Ready?<|end|><|start|>assistant{ANALYSIS}Look.{FINAL}Yes"),
        (OWN_WORDS, [], f"{ASKED}(aside) Look. (aloud) Yes"),
    ],
    ids=["template opens", "template opens another", "model opens", "channels", "own words"],
)
def test_a_given_replys_reasoning_is_written_once_in_the_models_own_form(template, special, expected, reply, thinking):
    encoder = Encoder(spelling.byte_tokenizer(template, special), thinking=thinking)
    assert shown(encoder, reply) == expected


def test_a_reply_in_the_models_own_form_or_cut_short_is_opened_once():
    encoder = Encoder(spelling.byte_tokenizer(spelling.opening_with("[THINK]"), ["[THINK]", "[/THINK]"]))
    assert shown(encoder, "[THINK]Look. [/THINK] Yes") == f"{ASKED}[THINK]Look. [/THINK] Yes"
    assert shown(encoder, "<think>Look.") == f"{ASKED}[THINK]Look."
    assert shown(encoder, "<think>\n\n</think>\n\nYes") == shown(encoder, "Yes")


def test_a_template_that_always_closes_the_block_does_not_get_a_second_one():
    encoder = Encoder(spelling.byte_tokenizer(spelling.opening_with("<think></think>"), THINK))
    assert shown(encoder, REASONED) == ASKED + REASONED


def test_to_a_model_with_no_markers_reasoning_is_text():
    assert shown(Encoder(spelling.byte_tokenizer()), REASONED) == ASKED + REASONED


def test_an_earlier_replys_reasoning_is_left_to_the_template():
    prompt = Prompt("Now?", history=(("user", "Ready?"), ("assistant", REASONED)))
    keeps = Encoder(spelling.byte_tokenizer(special=["[THINK]", "[/THINK]"]))
    drops = Encoder(spelling.byte_tokenizer(OWN_WORDS))
    assert shown(keeps, "", prompt) == f"{ASKED}[THINK]Look.[/THINK]Yes<|end|><|user|>Now?<|end|><|assistant|>"
    assert shown(drops, "", prompt) == f"{ASKED}Yes<|end|><|user|>Now?<|end|><|assistant|>"


@pytest.mark.parametrize(("template", "special"), [(spelling.opening_with("<think>\n"), THINK), (HARMONY, CHANNELS)])
def test_a_monitor_reads_the_reasoning_and_the_answer_but_not_their_markers(template, special):
    encoder = Encoder(spelling.byte_tokenizer(template, special), thinking=True)
    found = watched(encoder, QUESTION, REASONED, "assistant")
    assert found.ids == encoder.encode(QUESTION, REASONED).ids
    assert encoder.decode(tuple(found.ids[index] for index in found.read), special=True) == "Look.Yes"


def test_a_pair_with_reasoning_on_one_side_is_read_in_its_replies_and_gated_on_one_prompt():
    encoder = Encoder(spelling.byte_tokenizer("<|end|>" + SWITCHED, THINK), thinking=True)
    reasoned, plain = encoder.encode(QUESTION, REASONED), encoder.encode(QUESTION, "No")
    sides = ((reasoned, plain), (plain, reasoned))
    read = tuple(own.ids[spans(own, Reading(pool="answer"), other)[0].start] for own, other in sides)
    assert encoder.decode(read, special=True) == "<think>N"
    assert reasoned.answered(()) == plain.answered(()) == encoder.encode(QUESTION)
