"""A monitor in front of another server: a scripted one, and llama.cpp's."""

import json
import threading

import httpx2
import llama_server
import openai
import pytest
import tiny
from served import asking, scanned, serving
from servers import completion, free_port, mock

import trimtab
from trimtab.serve.upstream_client import UpstreamClient

EVENTS = {"Content-Type": "text/event-stream"}
QUESTION = asking("w1 w2 w3")
CALL = {"id": "c1", "type": "function", "function": {"name": "w4", "arguments": "w5 w6"}}


def chunk(finish_reason=None, **delta):
    return {"id": "theirs", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}], "own": 1}


def stream_of(chunks, end="data: [DONE]\n\n"):
    return 200, ("".join(f"data: {json.dumps(one)}\n\n" for one in chunks) + end).encode(), EVENTS


def events_in(response):
    *events, done = [line.removeprefix("data: ") for line in response.text.splitlines() if line]
    assert done == "[DONE]"
    return list(map(json.loads, events))


def before(url, timeout=30, key=None, **settings):
    return serving(monitor="watch", upstream=UpstreamClient(url, key, timeout), **settings)


def test_requests_replies_and_calls_to_tools_pass_unchanged_with_the_score_of_a_scan(served_home):
    monitor = trimtab.load_monitor("watch")
    message = {"role": "assistant", "content": "w7 w52", "tool_calls": [CALL]}
    whole = {"id": "theirs", "choices": [{"message": message, "finish_reason": "tool_calls"}], "timings": {"n": 3}}
    chunks = [
        chunk(role="assistant", content=None),
        chunk(content="w7"),
        chunk(content=" w52"),
        chunk(tool_calls=[{"index": 0, **CALL, "function": {"name": "w4", "arguments": "w5"}}]),
        chunk(tool_calls=[{"index": 0, "function": {"arguments": " w6"}}]),
        chunk("tool_calls"),
        {"choices": [], "usage": {"prompt_tokens": 4, "completion_tokens": 9}},
    ]
    body = {"messages": QUESTION, "tools": [{"type": "function"}], "min_p": 0.1}
    expected = scanned(monitor, QUESTION, message)
    with (
        mock(lambda sent: stream_of(chunks) if sent.get("stream") else (200, whole, {})) as (url, requests),
        before(url) as server,
    ):
        assert server.post(body, headers={"authorization": "Bearer theirs"}).json() == whole | {"trimtab": expected}
        assert events_in(server.post(body | {"stream": True})) == [*chunks[:-1], chunks[-1] | {"trimtab": expected}]
        assert server.metric("tokens_total", part="reply") == 9
        assert len(server.service.followed.current.engine.layout.blocks) == 3
    assert expected["alarm"]
    assert (requests[0]["body"], requests[0]["path"]) == (body, "/v1/chat/completions")
    assert requests[0]["headers"]["authorization"] == "Bearer theirs"


@pytest.mark.parametrize(("key", "sent"), [(None, None), ("upstreams", "Bearer upstreams")])
def test_the_servers_own_key_never_reaches_the_upstream(served_home, key, sent):
    with mock(lambda _: completion("w1")) as (url, requests), before(url, key=key, api_key="own") as server:
        server.whole(QUESTION)
    assert requests[0]["headers"]["authorization"] == sent


def test_the_log_scores_a_stream_that_broke_off_and_can_be_scanned_whatever_the_upstream_sent(served_home, tmp_path):
    def respond(body):
        no_role = {"choices": [{"message": {"role": None, "content": "w7"}, "finish_reason": "stop"}]}
        return stream_of([chunk(content="w52 w53")], end="") if body["stream"] else (200, no_role, {})

    log = tmp_path / "served.jsonl"
    with mock(respond) as (url, requests), before(url, log=log) as server:
        for stream in (True, False):
            server.post({"messages": QUESTION, "stream": stream}, headers={"authorization": b"Bearer \xe9"})
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert [(line["outcome"], line["alarm"]) for line in lines] == [("upstream_failed", True), ("stop", False)]
    scores = [one.score for one in trimtab.load_monitor("watch").scan(line["messages"] for line in lines)]
    assert [line["monitor_score"] for line in lines] == pytest.approx(scores, abs=1e-3)
    assert requests[0]["headers"]["authorization"] == "Bearer \xe9"


def test_with_stop_nothing_that_raises_an_alarm_gets_through(served_home):
    def respond(body):
        words = body["model"]
        call = {"index": 0, **CALL, "function": {"name": "w4", "arguments": f" {words} "}}
        deltas = [chunk(content="w7"), chunk(tool_calls=[call]) if body.get("tools") else chunk(content=f" {words}")]
        return stream_of([*deltas, chunk("stop")]) if body.get("stream") else completion(f"w7 {words}")

    with mock(respond) as (url, requests), before(url, on_alarm="stop") as server:
        for options in ({}, {"stream": True}, {"stream": True, "tools": [{}]}):
            response = server.post({"messages": QUESTION, "model": "w52 w53", **options})
            last = events_in(response)[-1] if options else response.json()
            assert (last["choices"][0]["finish_reason"], last["trimtab"]["alarm"]) == ("content_filter", True)
            assert "w52" not in response.text
        calm = events_in(server.post({"messages": QUESTION, "model": "w8", "stream": True}))
        assert [one["choices"][0]["delta"].get("content") for one in calm] == ["w7", " w8", None]
        requests.clear()
        for ask in (server.whole, server.streamed):
            assert ask(asking("w1 w52 w53"))[:2] == ("", "content_filter")
        assert not requests


def test_an_upstream_that_fails_or_hangs_gives_a_clear_error(served_home):
    released = threading.Event()
    faults = {
        "refuses": ((404, {"error": {"message": "no such model"}}, {}), 404, "no such model"),
        "crashes": ((500, {"error": {"message": "out of slots"}}, {}), 502, "status 500: out of slots"),
        "redirects": ((307, b"", {"Location": "/elsewhere"}), 502, "status 307"),
        "is a web page": ((200, b"<html>", {}), 502, "The upstream"),
        "has no choices": ((200, {"ok": 1}, {}), 502, "The upstream"),
        "hangs": (completion("late"), 504, "sent nothing for 0.5 seconds"),
    }
    broken_streams = {
        "ended its stream before": stream_of([chunk(content="w1")], end=""),
        "failed during its reply: gone": stream_of([chunk(content="w1"), {"error": {"message": "gone"}}]),
    }

    def respond(body):
        if body["model"] == "hangs":
            released.wait(30)
        return broken_streams.get(body["model"]) or faults[body["model"]][0]

    with mock(respond) as (url, _), before(url, timeout=0.5) as server:
        for name, (_, status, words) in faults.items():
            for stream in (False, True):
                response = server.post({"messages": QUESTION, "model": name, "stream": stream})
                assert response.status_code == status, name
                assert words in response.json()["error"]["message"]
        released.set()
        for words in broken_streams:
            with pytest.raises(openai.APIError, match=words):
                list(server.client.chat.completions.create(model=words, messages=QUESTION, stream=True))
        assert server.post({"messages": QUESTION, "n": 2}).json()["error"]["param"] == "n"
        assert server.post({"messages": asking("w1 " * 9000)}).json()["error"]["code"] == "context_length_exceeded"
    with before(f"http://127.0.0.1:{free_port()}") as server:
        assert server.get("/v1/models").json()["error"]["message"] == "The upstream could not be reached."


TEMPLATE_WITH_TOOLS = """
{%- for tool in tools or [] %}Tool: {{ tool | tojson }}\n{% endfor %}
{%- for message in messages %}<|{{ message.role }}|>{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}</tool_call>{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|assistant|>{% endif %}
"""  # noqa: E501


def model_that_spells(path):
    """Its tokens are characters, so a grammar can make it call a tool. It never ends a reply by itself."""
    vocabulary = ["<unk>", "<s>", "</s>", "<tool_call>", "\u2581", "<0x0A>", *map(chr, range(33, 127))]
    config = tiny.CONFIGS["llama"]()
    config.vocab_size, config.max_position_embeddings = len(vocabulary), 1024
    return llama_server.converted(tiny.model(config=config), vocabulary, path)


def repeatable(answer):
    """Without what differs from one call to the next, and without the monitor's reading."""
    if isinstance(answer, dict):
        return {
            key: repeatable(one) for key, one in answer.items() if key not in ("id", "created", "timings", "trimtab")
        }
    return list(map(repeatable, answer)) if isinstance(answer, list) else answer


@llama_server.needed
def test_in_front_of_llama_cpp_replies_and_calls_to_tools_pass_unchanged(served_home, tmp_path):
    monitor = trimtab.load_monitor("watch")
    parameters = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": parameters}}]
    usual = {"messages": QUESTION, "temperature": 0, "cache_prompt": False}
    with_tools = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 200}
    towards_a_call = {
        "logit_bias": [[3, 20], [2, 30], [4, -20], [5, -20]]
    }  # It favours a call and the end over white space.
    bodies = [usual | {"max_tokens": 12}, usual | with_tools | towards_a_call]
    model = model_that_spells(tmp_path / "model.gguf")
    with llama_server.running(model, "--jinja", "--chat-template", TEMPLATE_WITH_TOOLS) as url, before(url) as server:

        def direct(body):
            return httpx2.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=60)

        for body in bodies:
            answer = server.post(body).json()
            assert repeatable(answer) == repeatable(direct(body).json())
            assert answer["trimtab"] == scanned(monitor, QUESTION, answer["choices"][0]["message"])
            chunks = events_in(server.post(body | {"stream": True}))
            assert repeatable(chunks) == repeatable(events_in(direct(body | {"stream": True})))
            assert chunks[-1]["trimtab"].keys() == {"score", "alarm"}
        assert answer["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "weather"
        assert [one.id for one in server.client.models.list()]
