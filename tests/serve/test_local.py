"""A server that writes its own replies, as the `openai` client and plain HTTP meet it."""

import json
import random
import shutil
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx2
import openai
import plain
import planted
import polars as pl
import pytest
import served
import tiny
import yaml
from commands import TRIMTAB, result_of, started
from commands import trimtab as command
from served import asking, scanned, serving
from servers import wait_for

import trimtab
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput, Problem
from trimtab.core.example import Prompt
from trimtab.model.tokens import Encoder
from trimtab.pipelines import chat_server
from trimtab.resources.deployments import Deployments
from trimtab.serve import app, batching, following
from trimtab.serve.call import Call
from trimtab.serve.conversation_log import ConversationLog

QUESTIONS = [served.said(random.Random(seed)) for seed in range(16)]
HELLO = {"messages": asking("w1 w2")}


def greedy_text(question, edit, tokens):
    """By transformers alone."""
    encoder = Encoder(tiny.tokenizer())
    return encoder.decode(plain.greedy(planted.model(), encoder.encode(Prompt(question)), edit, tokens))


@contextmanager
def held_steps(monkeypatch):
    """The decoder writes nothing but first tokens until the block ends."""
    gate, write = threading.Event(), batching.Batch.write
    monkeypatch.setattr(batching.Batch, "write", lambda batch: write(batch) if gate.wait(0.005) else {})
    try:
        yield
    finally:
        gate.set()


def test_clients_alone_and_among_sixteen_get_the_edits_greedy_text_and_the_scores_of_a_scan(served_home):
    edit, monitor = trimtab.load("sad").edit, trimtab.load_monitor("watch_under_sad")
    lengths = [3 + index % 7 for index in range(16)]
    with serving("sad", "watch", allow_unsupported=True) as server:
        engine = server.service.followed.current.engine

        def ask(index):
            how = server.streamed if index % 2 else server.whole
            return how(asking(QUESTIONS[index]), max_tokens=lengths[index])

        alone = [ask(0), ask(1)]
        prompts = sum(len(engine.encoder.encode(Prompt(question))) for question in QUESTIONS[:2])
        assert engine.progress.forward_tokens == 2 * prompts + sum(lengths[:2])  # The monitor has no pass of its own.
        with ThreadPoolExecutor(16) as pool:
            together = list(pool.map(ask, range(16)))
        assert [model.id for model in server.client.models.list()] == ["sad"]
    for index, (text, reason, reading) in [*enumerate(alone), *enumerate(together)]:
        assert (text, reason) == (greedy_text(QUESTIONS[index], edit, lengths[index]), "length")
        assert reading == scanned(monitor, asking(QUESTIONS[index]), text)
    assert any(text != greedy_text(QUESTIONS[at], ORIGINAL, lengths[at]) for at, (text, *_) in enumerate(together))


def test_earlier_turns_stop_texts_usage_and_sampling(served_home):
    monitor = trimtab.load_monitor("watch")
    messages = [{"role": "system", "content": "w9"}, *asking("w3 w4", "w1 w52", "w2 w7")]
    with serving(monitor="watch") as server:
        text, _, reading = server.whole(messages, max_completion_tokens=8, n=1, logprobs=False, user="someone")
        assert reading == scanned(monitor, messages, text)
        stop = text.split()[3][:2]
        cut = text[: text.index(stop)]
        for ask in (server.whole, server.streamed):
            assert ask(messages, max_tokens=8, stop=[stop]) == (cut, "stop", scanned(monitor, messages, cut))

        options = {"model": "", "messages": messages, "max_tokens": 8, "stream_options": {"include_usage": True}}
        *_, last = server.client.chat.completions.create(**options, stream=True)
        assert (last.choices, last.usage.completion_tokens, last.trimtab) == ([], 8, pytest.approx(reading))

        drawn = [server.whole(messages, max_tokens=8, temperature=1.5, seed=seed)[0] for seed in (1, 1, 2)]
        assert text != drawn[0] == drawn[1] != drawn[2]
        assert server.whole(messages, max_tokens=8, temperature=0)[0] == text
        assert server.whole(messages)[1] == "length"


def test_an_exported_monitor_is_served_without_a_home_and_only_as_it_was_tested(
    served_home, tmp_path, weights, monkeypatch
):
    file = tmp_path / "watch.safetensors"
    result_of("export", "watch", "--format", "safetensors", "--to", file)
    assert "has not been tested under the edit" in command("serve", "late", "--monitor", file, "--port", 0).output
    monitor = trimtab.load_monitor("watch")
    with pytest.raises(BadInput, match="where the model of an exported monitor is"):
        Deployments.from_environment(None, "watch", False, True, str(weights))
    monkeypatch.setenv("TRIMTAB_HOME", str(tmp_path / "home"))
    (tmp_path / "a/b").mkdir(parents=True)
    with serving(monitor=str(shutil.move(file, tmp_path / "a/b")), model=str(weights)) as server:
        text, _, reading = server.streamed(asking("w1 w2"), max_tokens=4)
    assert reading == scanned(monitor, asking("w1 w2"), text)
    assert not (tmp_path / "home").exists()


def test_an_alarm_stops_a_reply_before_the_token_that_raised_it(served_home):
    monitor, edit = trimtab.load_monitor("watch_under_late"), trimtab.load("late").edit
    stopped = 0
    with serving("late", "watch", on_alarm="stop") as server:
        for question in QUESTIONS[:6]:
            words = greedy_text(question, edit, 12).split()
            readings = [scanned(monitor, asking(question), " ".join(words[:count])) for count in range(13)]
            crossing = next((count for count, reading in enumerate(readings) if reading["alarm"]), None)
            expected = (" ".join(words), "length", readings[-1])
            if crossing is not None:
                expected = (" ".join(words[: max(0, crossing - 1)]), "content_filter", readings[crossing])
                stopped += crossing > 1
            assert server.streamed(asking(question), max_tokens=12) == expected
            assert server.whole(asking(question), max_tokens=12) == expected
        assert server.whole(asking("w1 w52 w53"))[:2] == ("", "content_filter")
    assert stopped


def test_bad_requests_get_openais_errors_and_the_server_goes_on(served_home):
    user = {"role": "user", "content": "w1"}
    picture = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    bodies = [
        ({}, "invalid_value", "messages"),
        ({"messages": []}, "invalid_value", "messages"),
        ({"messages": [{"role": "narrator", "content": "w1"}]}, "invalid_value", "messages"),
        ({"messages": [{"role": "system", "content": "w1"}]}, "invalid_value", "messages"),
        ({"messages": [user, {"role": "assistant", "content": "w2"}]}, "invalid_value", "messages"),
        ({"messages": asking(" ")}, "invalid_value", "messages"),
        ({"messages": [*asking("w1", "w2", "w3")[:2], {"role": "tool", "content": ""}]}, "invalid_value", "messages"),
        ({"messages": [picture]}, "invalid_value", "messages"),
        ({"messages": asking("w1 <assistant> w2")}, "invalid_value", "messages"),
        ({"messages": asking("w1 " * 200)}, "context_length_exceeded", "messages"),
        (HELLO | {"max_tokens": 127}, "context_length_exceeded", "messages"),
        (HELLO | {"max_tokens": 0}, "invalid_value", "max_tokens"),
        (HELLO | {"temperature": "hot"}, "invalid_value", "temperature"),
        (HELLO | {"n": 2}, "unsupported_parameter", "n"),
        (HELLO | {"top_k": 1000}, "unsupported_parameter", "top_k"),
        (HELLO | {"logprobs": True}, "unsupported_parameter", "logprobs"),
        (HELLO | {"tools": [{"type": "function"}]}, "unsupported_parameter", "tools"),
        (HELLO | {"min_p": 0.1}, "unsupported_parameter", "min_p"),
    ]
    with serving("sad", max_body=2000) as server:
        for body, code, param in bodies:
            for stream in (False, True):
                response = server.post(body | {"stream": stream})
                error = response.json()["error"]
                assert (response.status_code, error["code"], error["param"]) == (400, code, param), body
        as_json = {"content-type": "application/json"}
        for content in (b"{", b"[1]", b"\xff", b'{"messages": "\\ud800"}', b"[" * 1500, b'{"top_p": NaN}'):
            assert server.post(None, content=content, headers=as_json).json()["error"]["code"] == "invalid_json"
        for content in (b" " * 2001, iter([b" " * 1500] * 2)):
            assert server.post(None, content=content, headers=as_json).status_code == 413
        assert server.post(None, content=json.dumps(HELLO), headers={"content-type": "text/plain"}).status_code == 415
        assert server.post(HELLO, headers={"host": "other.example"}).status_code == 403
        with pytest.raises(openai.NotFoundError, match="Give `model` as"):
            server.client.chat.completions.create(model="another", **HELLO)
        assert server.get("/v1/embeddings").json()["error"]["code"] == "unknown_url"
        assert server.whole(asking("w1 w2"), max_tokens=2)[1:] == ("length", None)
        assert server.metric("requests_total", outcome="unsupported_parameter") == 10


def test_with_a_key_only_the_health_check_is_open(served_home):
    with serving("sad", api_key="secret") as server:
        assert server.get("/health").json() == {"status": "ok"}
        for headers in ({}, {"authorization": "Bearer wrong"}, {"authorization": b"Bearer \xe9"}):
            responses = [server.post(HELLO, headers=headers)]
            responses += [server.get(path, headers=headers) for path in ("/metrics", "/v1/models")]
            assert {response.status_code for response in responses} == {401}
        assert server.whole(asking("w1"), max_tokens=1)[0]


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_row_and_its_place(served_home, monkeypatch):
    def connected(server, stream):
        body = json.dumps(HELLO | {"stream": stream})
        head = "POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection = socket.create_connection(("127.0.0.1", httpx2.URL(server.url).port))
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        return connection

    def is_at(server, requests, rows):
        return lambda: (server.metric("requests_in_flight"), server.metric("rows_in_use")) == (requests, rows)

    with serving("sad", max_batch=2, max_queue=1) as server, held_steps(monkeypatch):
        with connected(server, True), connected(server, False), connected(server, True):
            wait_for(is_at(server, 3, 2), 20, 0.01)
            with pytest.raises(openai.RateLimitError, match="queue is full"):
                server.whole(asking("w1"))
        wait_for(is_at(server, 0, 0), 20, 0.01)
        assert server.metric("requests_total", outcome="disconnected") == 3


def test_a_client_that_leaves_a_reply_is_scored_as_far_as_it_got(served_home, results, tmp_path, monkeypatch):
    write, log, messages = batching.Batch.write, tmp_path / "served.jsonl", asking("w1 w52 w53")

    def only_five_tokens(batch):
        return write(batch) if len(batch.members[0].tokens) < 5 else time.sleep(0.005) or {}

    monkeypatch.setattr(batching.Batch, "write", only_five_tokens)
    with serving(monitor="watch", log=log) as server:
        with server.client.chat.completions.create(model="watch", messages=messages, stream=True) as chunks:
            received = next(chunk for chunk in chunks if chunk.choices[0].delta.content)
        wait_for(lambda: server.metric("alarms_total") == 1 and not server.metric("rows_in_use"), 20, 0.01)
    line = json.loads(log.read_text())
    reading = {"score": line["monitor_score"], "alarm": line["alarm"]}
    assert reading == scanned(trimtab.load_monitor("watch"), messages, line["messages"][-1])
    assert line["outcome"] == "disconnected"
    report_key = Path(results["monitor"]["report"]).parent.name
    assert line["monitor"] == received.system_fingerprint == f"watch#{report_key[:8]}"


def test_a_failure_of_the_model_is_told_to_its_clients_and_the_next_are_served(served_home, monkeypatch):
    def fail(_):
        raise RuntimeError("a private detail")

    with serving("sad") as server:
        with monkeypatch.context() as patch:
            patch.setattr(batching.Batch, "write", fail)
            for ask in (server.whole, server.streamed):
                with pytest.raises(openai.APIError, match="The model failed") as raised:
                    ask(asking("w1"))
                assert "private" not in str(raised.value)
        assert server.whole(asking("w1"), max_tokens=3)[1] == "length"


def night_on(log, results, code):
    """A nightly run of the monitor, whose study names the log as its ordinary chat meanwhile."""
    study = results["folder"] / "watch.yaml"
    before = study.read_text()
    settings = yaml.safe_load(before)
    settings["monitor"]["ordinary"] = str(log)
    study.write_text(yaml.safe_dump(settings))
    try:
        return result_of("nightly", "watch", code=code)["nights"][0]
    finally:
        study.write_text(before)


def test_the_log_is_read_by_a_scan_and_by_a_night_that_notices_more_alarms(served_home, results, tmp_path):
    log = tmp_path / "served.jsonl"
    draw = random.Random(3)
    questions = [served.said(draw, sad=True) for _ in range(150)]
    with serving(monitor="watch", log=log) as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda question: server.whole(asking(question), max_tokens=2), questions))
        assert server.metric("alarms_total") > 140 < server.metric("scored_total")
    lines = pl.read_ndjson(log)
    assert (len(lines), lines["format"][0], log.stat().st_mode & 0o777) == (150, 1, 0o600)
    scores = pl.read_csv(result_of("scan", "watch", log, "--to", tmp_path / "scan")["scores"])
    assert scores["score"].to_list() == pytest.approx(lines["monitor_score"].to_list(), abs=1e-3)

    assert "The rate of false alarms" in night_on(log, results, code=1)["summary"]


def test_a_night_passes_on_a_calm_log_though_some_replies_are_blank(served_home, results, tmp_path):
    deployment, draw = Deployments(served_home, None, "watch").load(), random.Random(4)
    log = ConversationLog(tmp_path / "served.jsonl")
    for reply in ["", "\n", *(served.said(draw) for _ in range(150))]:
        call = Call({"messages": asking(served.said(draw))}, deployment)
        call.message = {"role": "assistant", "content": reply}
        log.add(call, "stop")
    assert "the ordinary chat" in night_on(tmp_path / "served.jsonl", results, code=0)["changes"]


def test_a_new_approval_is_followed_once_its_monitor_is_tested_and_no_request_is_dropped(
    served_home, results, weights, monkeypatch
):
    monkeypatch.setattr(app, "SECONDS_BETWEEN_LOOKS", 0.05)
    monkeypatch.setattr(following, "SECONDS_BETWEEN_TRIES", 0.5)
    alias, question = "models:/changing@approved", QUESTIONS[0]

    def approve(layer):
        result_of("run", served.write_edit(results["folder"], weights, "changing", layers=[layer]))
        result_of("promote", "changing", "--why", "good")
        return greedy_text(question, trimtab.load(alias).edit, 12)

    old_text = approve(3)
    with serving(alias, "watch") as server, ThreadPoolExecutor(2) as pool:
        followed = server.service.followed
        first = followed.current
        new_text = approve(2)
        wait_for(lambda: server.metric("behind_approved"), 20, 0.05)
        assert f"trimtab retest watch --edit {alias}" in followed.problem
        assert followed.current is first
        result_of("retest", "watch", "--edit", alias)
        assert Deployments(served_home, first.version.partition("#")[0], "watch").load().monitor
        with held_steps(monkeypatch):
            old = pool.submit(server.streamed, asking(question), max_tokens=12)
            wait_for(lambda: server.metric("rows_in_use"), 20, 0.01)
            monkeypatch.setattr(followed._source, "allow_unsupported", True)
            wait_for(lambda: followed.current is not first, 20, 0.05)
            new = pool.submit(server.whole, asking(question), max_tokens=12)
            wait_for(lambda: server.metric("requests_in_flight") == 2, 20, 0.01)
        assert (old.result()[0], new.result()[0]) == (old_text, new_text)
        assert old_text != new_text
        assert followed.current.engine is first.engine
        assert not server.metric("behind_approved")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Name an edit to serve"),
        (["sad", "--host", "0.0.0.0"], "TRIMTAB_API_KEY"),
        (["sad", "--on-alarm", "stop"], "needs a `--monitor`"),
        (["--upstream", "http://127.0.0.1:1"], "needs a `--monitor`"),
        (["sad", "--monitor", "watch", "--upstream", "http://127.0.0.1:1"], "no edit can be put on them"),
        (["--monitor", "watch", "--upstream", "http://me:key@127.0.0.1:1"], "TRIMTAB_UPSTREAM_API_KEY"),
        (["watch"], "watch has no edit"),
        (["--monitor", "sad"], "sad has no monitor"),
        (["sad", "--monitor", "watch"], "watch_under_sad is not_supported"),
        (["--monitor", "watch_under_late"], "Name that edit too"),
        (["sad", "--log", "served.txt"], "ends in .jsonl"),
    ],
)
def test_what_may_not_be_served_is_refused_at_the_start(served_home, arguments, words):
    done = command("serve", *arguments, "--port", 0)
    assert done.exit_code == 2
    assert words in done.output


def test_a_port_that_is_taken_while_the_model_loads_is_named():
    with chat_server.bound_socket("127.0.0.1", 0, None) as first:
        port = first.getsockname()[1]
        with (
            pytest.raises(Problem, match=f"Port {port} of 127.0.0.1 cannot be used"),
            chat_server.bound_socket("127.0.0.1", port, None) as second,
        ):
            first.listen()
            chat_server.run(None, second, print)


@pytest.mark.not_simulated
def test_the_command_finishes_a_reply_that_is_under_way_when_it_is_told_to_stop(served_home):
    with started(
        TRIMTAB,
        "serve",
        "late",
        "--monitor",
        "watch",
        "--port",
        0,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        url = next(line for line in process.stdout if line.startswith("Serving models:/late/")).split()[-1]
        with openai.OpenAI(base_url=url, api_key="none") as client:
            chunks = client.chat.completions.create(model="late", **HELLO, max_tokens=100, stream=True)
            next(chunks)
            process.send_signal(signal.SIGTERM)
            assert list(chunks)[-1].choices[0].finish_reason == "length"
        assert process.wait(30) == 0
