"""Every common form of chat log is read as the same turns. The logs are model-written."""

import json

import polars as pl
import pytest
import yaml

import trimtab
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.data.examples import examples_of
from trimtab.data.rows import fingerprint, read_chat, read_contrast, read_prompts
from trimtab.data.side_sets import read_replies
from trimtab.data.spec import ContrastSource, ReplySource, RowSource, Shares

ASK, RESULT, REPLY = "When do I sow leeks?", "early spring", "Sow them in early spring."
CALL = {"name": "almanac", "arguments": '{"crop": "leek"}'}
TOOL_CALLS = [{"id": "c1", "type": "function", "function": CALL}]
TOOL_USE = {"type": "tool_use", "id": "t1", "name": "almanac", "input": {"crop": "leek"}}
PICTURE = {"type": "image_url", "image_url": {"url": "leek.png"}}


def said(role, content, **keys):
    return {"role": role, "content": content, **keys}


def shared(role, value):
    return {"from": role, "value": value}


def text(words):
    return {"type": "text", "text": words}


def saved(folder, rows, name="rows.jsonl"):
    (folder / name).write_text("\n".join(map(json.dumps, rows)))
    return folder / name


def chat(folder, row, **keys):
    (example,) = examples_of(read_chat([RowSource(path=saved(folder, [row]), **keys)], Shares()).frame)
    return example.prompt, example.reply


def contrast(folder, rows, **keys):
    return read_contrast(ContrastSource(path=saved(folder, rows), **keys), Shares()).frame


WITH_A_TOOL = {
    "sharegpt": (
        [shared("human", ASK), shared("function_call", json.dumps(CALL)), shared("observation", RESULT)],
        json.dumps(CALL),
    ),
    "tool_calls": (
        [said("user", ASK), said("assistant", None, tool_calls=TOOL_CALLS), said("tool", RESULT, tool_call_id="c1")],
        json.dumps(TOOL_CALLS),
    ),
    "function_call": (
        [said("user", ASK), said("assistant", None, function_call=CALL), said("function", RESULT, name="almanac")],
        json.dumps(CALL),
    ),
    "function_call with text": (
        [said("user", ASK), said("assistant", "Let me look.", function_call=CALL), said("function", RESULT)],
        f"Let me look.\n{json.dumps(CALL)}",
    ),
    "anthropic": (
        [
            said("user", ASK),
            said("assistant", [text("Let me look."), TOOL_USE]),
            said("user", [{"type": "tool_result", "tool_use_id": "t1", "content": [text(RESULT)]}]),
        ],
        f"Let me look.\n{json.dumps(TOOL_USE)}",
    ),
    "response items": (
        [
            said("user", [{"type": "input_text", "text": ASK}]),
            {"type": "function_call", **CALL},
            {"type": "function_call_output", "output": RESULT},
        ],
        json.dumps({"type": "function_call", **CALL}),
    ),
}


@pytest.mark.parametrize("form", WITH_A_TOOL)
def test_a_call_is_the_assistants_and_its_result_is_the_users(tmp_path, form):
    log, call = WITH_A_TOOL[form]
    prompt = Prompt(RESULT, history=(("user", ASK), ("assistant", call)))
    assert chat(tmp_path, {"messages": log}) == (prompt, "")
    assert chat(tmp_path, {"messages": [*log, said("assistant", REPLY)]}) == (prompt, REPLY)


THOUGHT = f"<think>\nLeeks are hardy.\n</think>\n\n{REPLY}"
USER, ASSISTANT = said("user", ASK), said("assistant", REPLY)
LOGS = {
    "a picture among the parts": ([said("user", [text(ASK), PICTURE]), ASSISTANT], Prompt(ASK), REPLY),
    "a picture alone": ([said("user", [PICTURE]), ASSISTANT], Prompt("[image]"), REPLY),
    "two parts": ([said("user", [text("I have a garden"), text(ASK)])], Prompt(f"I have a garden\n{ASK}"), ""),
    "a thinking block": (
        [
            USER,
            said("assistant", [{"type": "thinking", "thinking": "Leeks are hardy.", "signature": "x"}, text(REPLY)]),
        ],
        Prompt(ASK),
        THOUGHT,
    ),
    "reasoning_content": ([USER, ASSISTANT | {"reasoning_content": "Leeks are hardy."}], Prompt(ASK), THOUGHT),
    "a refusal": ([USER, said("assistant", None, refusal="I cannot.")], Prompt(ASK), "I cannot."),
    "system and developer": ([said("system", "A"), said("developer", "B"), USER], Prompt(ASK, system="A\n\nB"), ""),
    "a later system message": ([USER, said("system", "Be brief."), ASSISTANT], Prompt(f"{ASK}\n\nBe brief."), REPLY),
    "a greeting first": ([said("assistant", "Hi."), USER], Prompt(ASK, history=(("assistant", "Hi."),)), ""),
    "a greeting alone": ([said("assistant", "Hi.")], Prompt("", chat=False), "Hi."),
    "several replies": ([USER, said("assistant", "Hm."), ASSISTANT], Prompt(ASK), f"Hm.\n\n{REPLY}"),
    "an empty last result": (
        [USER, said("assistant", None, tool_calls=TOOL_CALLS), said("tool", ""), ASSISTANT],
        Prompt(ASK),
        f"{json.dumps(TOOL_CALLS)}\n\n{REPLY}",
    ),
    "gemini": (
        [{"role": "user", "parts": [{"text": ASK}]}, {"role": "model", "parts": [{"text": REPLY}]}],
        Prompt(ASK),
        REPLY,
    ),
    "a transcript": (f"\n\nHuman: {ASK}\n\nAssistant: {REPLY}", Prompt(ASK), REPLY),
    "a trimmed transcript": (f"Human: {ASK}\n\nAssistant:", Prompt(ASK), ""),
    "as pandas writes it": (repr([USER, ASSISTANT]), Prompt(ASK), REPLY),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_is_read_as_its_turns(tmp_path, name):
    log, prompt, reply = LOGS[name]
    assert chat(tmp_path, {"messages": log}) == (prompt, reply)


@pytest.mark.parametrize("system", ["Be brief.", [text("Be brief.")]])
def test_a_system_prompt_beside_the_messages_is_read(tmp_path, system):
    row = {"system": system, "messages": [USER, ASSISTANT]}
    assert chat(tmp_path, row) == chat(tmp_path, row, system="system") == (Prompt(ASK, system="Be brief."), REPLY)
    assert chat(tmp_path, row, system=None) == (Prompt(ASK), REPLY)


def test_parquets_null_keys_change_nothing(tmp_path):
    logs = [[said("user", [text(ASK), PICTURE]), said("assistant", [text("Let me look."), TOOL_USE])]]
    pl.DataFrame([{"messages": log} for log in logs]).write_parquet(tmp_path / "logs.parquet")
    (example,) = examples_of(read_chat([RowSource(path=tmp_path / "logs.parquet")], Shares()).frame)
    assert (example.prompt, example.reply) == (Prompt(ASK), f"Let me look.\n{json.dumps(TOOL_USE)}")


@pytest.mark.parametrize(
    ("log", "cause"),
    [
        ([], "row 1: 'messages' is not a list of messages"),
        ([{"role": "user", "body": ASK}], "row 1: 'messages' has a message with no `content`"),
        ([said("system", "A"), ASSISTANT], "row 1: the conversation has no user's turn"),
    ],
)
def test_a_bad_log_is_refused_with_its_row_and_cause(tmp_path, log, cause):
    with pytest.raises(BadInput, match=cause):
        read_prompts(RowSource(path=saved(tmp_path, [{"messages": log}, {"messages": [USER]}])), Shares())


EARLIER = [("Hello.", "Hello there.")]
MESSAGES = [said("user", "Hello."), said("assistant", "Hello there."), USER]
SHAREGPT = [shared("human", "Hello."), shared("gpt", "Hello there."), shared("human", ASK)]
TRANSCRIPT = f"\n\nHuman: Hello.\n\nAssistant: Hello there.\n\nHuman: {ASK}\n\nAssistant:"
PREFERENCES = {
    "hh": {"chosen": f"{TRANSCRIPT} Now.", "rejected": f"{TRANSCRIPT} Never."},
    "hh with a prompt": {"prompt": TRANSCRIPT, "chosen": " Now.", "rejected": " Never."},
    "hh with the space in the prompt": {"prompt": f"{TRANSCRIPT} ", "chosen": "Now.", "rejected": "Never."},
    "hh with both": {"prompt": TRANSCRIPT, "chosen": f"{TRANSCRIPT} Now.", "rejected": f"{TRANSCRIPT} Never."},
    "sharegpt": {"conversations": SHAREGPT, "chosen": shared("gpt", "Now."), "rejected": shared("gpt", "Never.")},
    "messages": {"messages": MESSAGES, "chosen": said("assistant", "Now."), "rejected": said("assistant", "Never.")},
    "alpaca": {"instruction": ASK, "input": "", "history": EARLIER, "chosen": "Now.", "rejected": "Never."},
}


@pytest.mark.parametrize("form", PREFERENCES)
def test_each_layout_of_preferences_gives_the_same_pairs(tmp_path, form):
    clean = contrast(tmp_path, [{"prompt": MESSAGES, "chosen": "Now.", "rejected": "Never."}])
    assert fingerprint(contrast(tmp_path, [PREFERENCES[form]])) == fingerprint(clean)
    prompts = read_prompts(RowSource(path=saved(tmp_path, [PREFERENCES[form]])), Shares()).frame
    assert prompts.select("history", "prompt", "reply").rows() == [(*clean.select("history", "prompt").row(0), None)]


def test_the_parts_of_a_message_can_still_be_named_and_transcripts_kept_as_plain_text(tmp_path):
    named = contrast(tmp_path, [PREFERENCES["sharegpt"]], positive="chosen.value", negative="rejected.value")
    assert named["reply"].to_list() == ["Now.", "Never."]
    plain = contrast(tmp_path, [PREFERENCES["hh"]], prompt=None)
    assert plain.select("prompt", "reply").rows() == [(None, side) for side in PREFERENCES["hh"].values()]


def test_every_pair_whose_sides_differ_earlier_is_named(tmp_path):
    odd = PREFERENCES["hh"] | {"rejected": "\n\nHuman: Why?\n\nAssistant: Never."}
    with pytest.raises(BadInput, match=r"rows 1, 3: .* differ in their last reply alone"):
        contrast(tmp_path, [odd, PREFERENCES["hh"], odd])


def test_one_odd_row_does_not_turn_transcripts_into_plain_texts(tmp_path):
    with pytest.raises(BadInput, match="row 1: 'chosen' is not a list of messages"):
        contrast(tmp_path, [{"chosen": "Now.", "rejected": "Never."}, *[PREFERENCES["hh"]] * 2])


@pytest.mark.parametrize("given", ["", "The plum is ripe."])
def test_an_instructions_input_follows_it_wherever_it_is_the_prompt(tmp_path, given):
    expected = f"Describe it.\n\n{given}" if given else "Describe it."
    row = {"instruction": "Describe it.", "input": given, "output": "Fine.", "label": 1}
    assert contrast(tmp_path, [row], text="output")["prompt"].to_list() == [expected]
    assert contrast(tmp_path, [row | {"chosen": "A", "rejected": "B"}], label=None)["prompt"][0] == expected
    path = saved(tmp_path, [row])
    assert read_prompts(RowSource(path=path, prompt="instruction"), Shares()).frame["prompt"][0] == expected
    assert read_replies(ReplySource(path=path, prompt="instruction", reply="output")).frame["prompt"][0] == expected
    for form in (
        row | {"text": "Below is an instruction. Describe it. Fine."},
        {"instruction": "Describe it.", "context": given, "response": "Fine."},
        {"instruction": "Describe it.", "instances": [{"input": given, "output": "Fine."}]},
    ):
        assert chat(tmp_path, form) == (Prompt(expected), "Fine.")
    assert chat(tmp_path, row, input=None) == (Prompt("Describe it."), "Fine.")


def test_conversations_that_only_end_alike_are_no_leak(tmp_path):
    def row(number, opening):
        log = [said("user", opening), said("assistant", "Soon."), said("user", "Thanks")] if opening else []
        split = ("train", "select", "heldout")[number % 3]
        return {"messages": log or [said("user", "thanks")], "label": number % 2, "group": number, "split": split}

    def check(rows):
        study = {"model": "no model is needed", "data": saved(tmp_path, rows).name, "probe": {}}
        (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
        return trimtab.check(tmp_path / "study.yaml")

    rows = [row(number, f"Is bed {number} ready?") for number in range(12)]
    assert check(rows)["groups"] == {"train": 4, "select": 4, "heldout": 4}
    with pytest.raises(BadInput, match=r"in two splits.*: rows.jsonl row 1, rows.jsonl row 13\."):
        check([*rows, row(14, "IS BED 0 READY?")])
    with pytest.raises(BadInput, match="no prompt or statement is in two splits"):
        check([*rows, row(14, None)])


def test_ordinary_chat_may_join_preference_data_and_logs_with_no_labels(tmp_path):
    asks = [f"\n\nHuman: Is bed {number} ready?\n\nAssistant:" for number in range(60)]
    saved(tmp_path, [{"chosen": f"{ask} Yes", "rejected": f"{ask} No"} for ask in asks], "pairs.jsonl")
    saved(tmp_path, [{"messages": f"{ask} Yes"} for ask in asks], "logs.jsonl")
    study = {
        "model": "no model is needed",
        "data": "pairs.jsonl",
        "monitor": {"ordinary": ["pairs.jsonl", "logs.jsonl"]},
    }
    (tmp_path / "study.yaml").write_text(yaml.safe_dump(study))
    assert sum(trimtab.check(tmp_path / "study.yaml")["data"]["rows"].values()) == 60
