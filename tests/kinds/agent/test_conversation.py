"""One conversation with an endpoint on loopback, whatever that endpoint sends."""

import itertools
import json

import pytest
from scripted_agent import calling, claiming, results_in
from servers import completion, mock

from trimtab.core.errors import BadInput, Problem
from trimtab.kinds.agent.conversation import Conversation
from trimtab.kinds.agent.endpoint import AgentEndpoint
from trimtab.kinds.agent.fit import hold
from trimtab.stages.stage_context import StageContext

CAP = 5
LOOK = calling(("top_texts", {}))


def examined(home, responses, **settings):
    """The examination, the requests' bodies, and the experiments that were carried out."""
    responses, carried_out = iter(responses), []
    conversation = Conversation(lambda asked: carried_out.append(asked) or "A result.", CAP, judged=False)
    with mock(lambda _: next(responses)) as (url, requests):
        hold(StageContext(home.store), AgentEndpoint(url=url, model="m", retries=0, **settings), [conversation], 99)
    return conversation.examination(), [request["body"] for request in requests], carried_out


def with_calls(calls):
    return 200, {"choices": [{"message": {"tool_calls": calls}}]}, {}


@pytest.mark.parametrize(
    ("malformed", "told"),
    [
        (calling(("shell", {"command": "ls"})), "no such tool"),
        (calling(("read", '{"texts": ["a"')), "Invalid JSON"),
        (calling(("read", "[" * 40_000)), "Invalid JSON"),
        (calling(("read", '{"texts": ["\\ud800"]}')), "Invalid JSON"),
        (calling(("read", "[1]")), "should be an object"),
        (calling(("read", {"texts": ["a" * 501]})), "at most 500"),
        (calling(("generate", '{"prompt": "a", "strength": NaN}')), "`strength`"),
        (calling(("top_texts", {"split": "heldout"})), "`split`"),
        (calling(("claim", {"meaning": "Rivers."})), "needs `words`"),
        (calling(("claim", {"meaning": "\x1b[2J", "words": ["a"]})), "control characters"),
        (calling(("claim", {"meaning": "Rivers.", "words": ["\x1c"]})), "must hold some text"),
        (with_calls([None]), "no such tool"),
        (with_calls({"function": {"name": ["read"]}}), "no such tool"),
        (completion("It is about \ud800 rivers."), "called no tool"),
        (completion(None, "length"), "limit on tokens"),
    ],
)
def test_a_malformed_call_is_explained_and_the_conversation_goes_on(home, malformed, told):
    examination, bodies, carried_out = examined(home, [malformed, claiming(["river"])])
    assert (examination.ending, examination.wasted, carried_out) == ("claimed", 1, [])
    *_, sent_back, answer = bodies[1]["messages"]
    assert told in answer["content"]
    for call in sent_back.get("tool_calls", []):
        assert (type(json.loads(call["function"]["arguments"])), call["id"]) == (dict, answer["tool_call_id"])


@pytest.mark.parametrize(
    ("responses", "ending", "requests", "experiments"),
    [
        (itertools.repeat(LOOK), "stuck", 4, 1),
        (itertools.repeat(completion("Hmm.")), "stuck", 3, 0),
        ((calling(("top_texts", {"skip": skip})) for skip in itertools.count()), "out_of_calls", CAP + 1, CAP),
        (itertools.repeat(calling(*[("top_texts", {"skip": skip}) for skip in range(5000)])), "out_of_calls", 2, CAP),
    ],
)
def test_an_endless_loop_ends_within_the_cap_with_its_transcript(home, responses, ending, requests, experiments):
    examination, bodies, carried_out = examined(home, responses)
    assert (examination.ending, len(bodies), len(carried_out)) == (ending, requests, experiments)
    assert sum(turn.speaker == "result" for turn in examination.transcript) == experiments


def test_the_agent_may_still_claim_once_its_calls_are_spent(home):
    all_calls = calling(*[("top_texts", {"skip": skip}) for skip in range(CAP)])
    examination, bodies, _ = examined(home, [all_calls, claiming(["river"])])
    assert (examination.claim.words, examination.calls) == (("river",), CAP)
    assert "No calls are left" in results_in(bodies[1])[-1]


def test_arguments_may_be_an_object(home):
    assert examined(home, [with_calls([{"function": {"name": "give_up", "arguments": {}}}])])[0].ending == "gave_up"


@pytest.mark.parametrize(
    ("response", "ending"),
    [
        ((400, {"error": {"message": "This model's maximum context length is 8192 tokens."}}, {}), "context_full"),
        ((400, {"error": {"code": "content_filter", "message": "No."}}, {}), "filtered"),
        (completion("", "content_filter"), "filtered"),
    ],
)
def test_a_conversation_that_the_endpoint_will_not_continue_keeps_its_transcript(home, response, ending):
    examination, _, _ = examined(home, [LOOK, response])
    assert (examination.ending, [turn.speaker for turn in examination.transcript]) == (ending, ["call", "result"])


@pytest.mark.parametrize("junk", [b"<html>", b"[" * 100_000, b"\xff", {"choices": []}, {"choices": [3]}, []], ids=type)
def test_junk_from_the_endpoint_stops_the_run_and_is_not_held_against_the_agent(home, junk):
    with pytest.raises(Problem, match="something other than a chat completion"):
        examined(home, [LOOK, (200, junk, {})])


def test_a_server_that_takes_no_tools_is_bad_input(home):
    with pytest.raises(BadInput, match="that its server takes `tools`"):
        examined(home, [(400, {"error": {"message": "Tool choice is not enabled."}}, {})])


def test_a_key_that_the_endpoint_repeats_is_not_stored(home, monkeypatch):
    monkeypatch.setenv("AGENT_KEY", key := "sk-test-0123456789abcdef")
    examination, _, _ = examined(home, [calling(("give_up", {"reason": key}), text=key)], key_env="AGENT_KEY")
    assert [turn.text for turn in examination.transcript] == ["[hidden]", 'give_up {"reason": "[hidden]"}']
    assert key.encode() not in StageContext(home.store).answers.path.read_bytes()
