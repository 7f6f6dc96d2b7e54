"""A conversation's tokens are those of the whole text that the model's template writes."""

import json

import numpy as np
import planted
import pytest
import spelling
import tiny
import torch
from tokenizers import AddedToken

import trimtab
from trimtab.backends.exact import generation
from trimtab.backends.exact.capture import spans
from trimtab.backends.exact.engine import Engine
from trimtab.backends.exact.lenses import promoted_tokens
from trimtab.backends.exact.watching import watched
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Case, Pair, Prompt
from trimtab.kinds.steer.exporting import steering_of
from trimtab.model.locating import locate
from trimtab.model.spec import ModelSpec, Reading
from trimtab.model.tokens import Encoder
from trimtab.pipelines import chatting
from trimtab.stages.cached_model import CachedModel
from trimtab.stages.model import model as model_stage
from trimtab.stages.stage_context import StageContext

QUESTION = Prompt("Is it ready?")
TRIMS = spelling.USUAL.replace("m.content", "m.content | trim")
TOKENIZERS = [spelling.byte_tokenizer, spelling.sentencepiece_tokenizer]


def ids_of(tokenizer, text):
    return tuple(tokenizer.encode(text, add_special_tokens=False))


def encoder_of(folder, **keys):
    return Engine.load(locate(ModelSpec(id=str(folder), dtype="float32", device="cpu", **keys))).encoder


def lab_of(folder, home):
    ctx = StageContext(home.store)
    return CachedModel(ctx, model_stage(ctx, ctx.locate(ModelSpec(id=str(folder), dtype="float32", device="cpu")), []))


@pytest.mark.parametrize("make", TOKENIZERS)
@pytest.mark.parametrize(
    ("template", "end"),
    [
        (spelling.ENDS_IN_NEWLINE, "<|end|>\n"),
        (spelling.SPACE_BEFORE_REPLY, "\n"),
        (spelling.ENDS_IN_SPACE, "\n"),
        (TRIMS, "<|end|>"),
    ],
    ids=["newline", "space before the reply", "space after the prompt", "trims"],
)
def test_the_tokens_are_those_of_the_whole_conversation(make, template, end):
    tokenizer = make(template)
    encoder = Encoder(tokenizer)
    for reply in ("Yes, it is.", "No.", " (A)\n"):
        messages = [{"role": "user", "content": QUESTION.text}, {"role": "assistant", "content": reply}]
        whole = tokenizer.apply_chat_template(messages, tokenize=False).removesuffix(end)
        tokens = encoder.encode(QUESTION, reply)
        assert tokens.ids == ids_of(tokenizer, whole)
        assert encoder.decode(tokens.reply).strip() == reply.strip()
        assert watched(encoder, QUESTION, reply, "all").ids == tokens.ids


@pytest.mark.parametrize("prompt", [QUESTION, Prompt("Assistant: ", chat=False)])
def test_a_token_that_spans_the_boundary_is_the_replys_and_generation_starts_from_the_prompt_alone(prompt):
    encoder = Encoder(tokenizer := spelling.sentencepiece_tokenizer(spelling.ENDS_IN_SPACE))
    tokens = encoder.encode(prompt, "Yes")
    assert tokenizer.convert_ids_to_tokens(list(tokens.ids[tokens.prompt_length - 1 :])) == [":", "▁Y", "e", "s"]
    assert tokens.answered(()) == encoder.encode(prompt)
    assert tokenizer.convert_ids_to_tokens(tokens.answered(()).ids[-1]) == "▁"


def test_a_special_token_that_swallows_the_space_after_it_stays_in_the_prompt():
    tokenizer = spelling.byte_tokenizer(spelling.opening_with("<|go|>"), special=[AddedToken("<|go|>", rstrip=True)])
    assert Encoder(tokenizer).encode(QUESTION, " Yes").reply == ids_of(tokenizer, "Yes")


def test_the_answer_is_read_in_each_reply_when_only_one_shares_a_token_with_the_prompt():
    encoder = Encoder(tokenizer := spelling.sentencepiece_tokenizer(spelling.ENDS_IN_SPACE))
    yes, no = encoder.encode(QUESTION, "Yes"), encoder.encode(QUESTION, "No")
    read = [own.ids[spans(own, Reading(pool="answer"), other)[0].start] for own, other in ((yes, no), (no, yes))]
    assert tokenizer.convert_ids_to_tokens(read) == ["▁Y", "N"]


@pytest.mark.parametrize("template", [spelling.ENDS_IN_SPACE, spelling.SPACE_BEFORE_REPLY], ids=["after", "before"])
def test_margins_at_a_spanning_token_are_those_of_plain_transformers(tmp_path, home, template):
    tokenizer = spelling.sentencepiece_tokenizer(template)
    cached_model, model = lab_of(spelling.save(tmp_path / "tiny", tokenizer), home), spelling.model(tokenizer)

    def logprob(text, token):
        logits = model(torch.tensor([ids_of(tokenizer, f"User: Is it ready?\n{text}")])).logits[0, -1]
        return logits.log_softmax(-1)[tokenizer.convert_tokens_to_ids(token)].item()

    pairs = [Pair("Yes", "No"), Pair("No", "Yes"), Pair("No", "Maybe"), Pair("Yes", ""), Pair("No", "")]
    cases = [Case(str(index), "group", QUESTION, (pair,)) for index, pair in enumerate(pairs)]
    fork = logprob("Assistant:", "▁Y") - logprob("Assistant:", "▁")
    later_fork = logprob("Assistant: ", "N") - logprob("Assistant: ", "M")
    openings = [logprob("Assistant:", "▁Y"), logprob("Assistant: ", "N")]
    (margins,) = cached_model.margins(cases, [ORIGINAL], "first_difference")
    np.testing.assert_allclose(margins, [fork, -fork, later_fork, *openings], atol=1e-4)


@pytest.mark.parametrize(
    ("template", "read", "shown"),
    [
        (spelling.ENDS_IN_NEWLINE, "text", "<|assistant|>\nYes, it is."),
        (spelling.SPACE_BEFORE_REPLY, "reply", "\nAssistant: Yes, it is."),
    ],
    ids=["gains no space", "loses no space"],
)
def test_check_shows_the_conversation_as_the_model_sees_it(tmp_path, template, read, shown):
    folder = spelling.save(tmp_path / "tiny", spelling.sentencepiece_tokenizer(template))
    rows = [
        {"prompt": f"Is {a}{b} ready?", "positive": "Yes, it is.", "negative": "Yet not."}
        for a in "abcdefgh"
        for b in "klmnopqr"
    ]
    example = trimtab.check(planted.write_study(tmp_path, folder, rows, neutral=None, read=read))["example"]
    assert "".join(example.values()).endswith(shown)


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_template_is_used(tmp_path, name):
    folder = spelling.save(tmp_path, spelling.byte_tokenizer(None))
    (folder / name).write_text(json.dumps({"chat_template": spelling.USUAL}))
    encoder = encoder_of(folder)
    assert (
        encoder.decode(encoder.encode(QUESTION, "Yes").ids, special=True)
        == "<|user|>Is it ready?<|end|><|assistant|>Yes"
    )


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ("{", "chat_template.json .* is not valid"),
        ("[]", "chat_template.json .* has no text under `chat_template`"),
        ('{"chat_template": "<|user|><|assistant|>"}', "leaves out what the user says"),
    ],
)
def test_an_unusable_template_is_refused_unless_it_is_turned_off(tmp_path, content, reason):
    folder = spelling.save(tmp_path, spelling.byte_tokenizer(None))
    (folder / "chat_template.json").write_text(content)
    with pytest.raises(BadInput, match=f"{reason}.*model.template: false"):
        encoder_of(folder)
    assert encoder_of(folder, template=False).render(QUESTION, "Yes") == "Is it ready? Yes"


@pytest.mark.parametrize(
    "content",
    [
        "{% for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}",
        "{{ m.content[0].text }}",
        "{{ '' + m['content'][0]['text'] }}",
        "{{ m.content | selectattr('type', 'equalto', 'text') | map(attribute='text') | join }}",
        "{{ m.content if m.role == 'system' else m.content[0].text }}",
        "{{ m.content[0].text if m.role == 'system' else m.content }}",
    ],
)
def test_a_template_that_wants_parts_gets_them(content):
    prompt = Prompt("Now?", system="Be brief.", history=(("user", "Ready?"), ("assistant", "No.")))
    tokens = Encoder(spelling.byte_tokenizer(spelling.USUAL.replace("{{ m.content }}", content))).encode(prompt, "Yes")
    assert tokens == Encoder(spelling.byte_tokenizer()).encode(prompt, "Yes")


@pytest.mark.parametrize(
    ("rule", "start"),
    [
        (
            "{% if messages[0].role != 'user' %}{{ raise_exception('User first') }}{% endif %}",
            "<|user|>Be brief.<|end|>",
        ),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('No system') }}{% endif %}",
            "<|user|>Be brief.<|end|>",
        ),
        ("", "<|system|>Be brief.<|end|>"),
    ],
)
def test_a_conversation_may_begin_with_the_assistant(rule, start):
    encoder = Encoder(spelling.byte_tokenizer(rule + spelling.USUAL), "Be brief.")
    text = encoder.render(Prompt("Ready?", history=(("assistant", "Hello."),)))
    assert text == f"{start}<|assistant|>Hello.<|end|><|user|>Ready?<|end|><|assistant|>"


@pytest.mark.parametrize("make", TOKENIZERS)
def test_different_promoted_tokens_are_shown_differently(make):
    tokenizer = make()
    engine = Engine(spelling.model(tokenizer), Encoder(tokenizer))
    raised, _ = promoted_tokens(engine, np.ones(32), 1.0, len(tokenizer))
    assert len(set(raised)) == len(tokenizer)
    assert {" ", "Y", "<|end|>"} <= set(raised)


def test_a_study_can_turn_the_template_off(tmp_path, weights, home, monkeypatch):
    settings = {"id": str(weights), "dtype": "float32", "device": "cpu"}
    sizes = {"reply_tokens": 4, "kl_tokens": 2, "select_prompts": 16, "race_prompts": 4, "heldout_prompts": 4}
    steer = {"layers": [2], "kl_matched_placebos": 0, "sizes": sizes | {"kl_prompts": 4}}
    study = planted.write_study(tmp_path, weights, planted.rows(100), model=settings | {"template": False}, steer=steer)
    run = planted.built(study, home, "report")
    report = run.verified("report")
    assert locate(ModelSpec(**settings)).identity != locate(run.study.model).identity
    assert run.verified("activations").result.rendered in {
        f"{row['prompt']} {row[side]}" for row in planted.rows(100) for side in ("positive", "negative")
    }
    assert "Turned off (<code>model.template: false</code>)" in (report.folder / "report.html").read_text("utf-8")
    assert steering_of(report, run.verified("choice")).about["model"]["template"] is False

    asked = []

    def generate(engine, prompts, edits, tokens):
        asked.extend(prompt.ids for prompt in prompts)
        return generation.generate(engine, prompts, edits, tokens)

    monkeypatch.setattr(chatting, "generate", generate)
    monkeypatch.setattr(chatting, "edit_report", lambda home, target: report)
    list(chatting.chat(home, str(study), ["w1 w2"], 2))
    assert asked == [tuple(tiny.tokenizer().encode("w1 w2"))] * 2


def test_a_stored_model_with_no_template_key_uses_its_template(weights, home):
    cached_model = lab_of(weights, home)
    stored = cached_model.model
    del stored.facts["template"]
    assert "template" not in stored.facts
    assert stored.encoder(cached_model.ctx).render(Prompt("w1")) == "<s> <user> w1 <assistant>"
