"""A monitor scores every form of chat log, with its calls to tools and their results."""

import json
import random
from dataclasses import replace

import planted
import pytest
import yaml

from trimtab.core.errors import BadInput
from trimtab.data.spec import RowSource
from trimtab.kinds.monitor.scanning import Scanner


@pytest.fixture(scope="module")
def scanner(tmp_path_factory, weights, shared_home):
    folder, draw = tmp_path_factory.mktemp("scanning"), random.Random(0)
    planted.write_csv(folder / "pairs.csv", planted.rows(60))
    ordinary = [{"prompt": " ".join(draw.choices(planted.PLAIN, k=6)), "reply": "w1 w2"} for _ in range(60)]
    planted.write_csv(folder / "ordinary.csv", ordinary)
    monitor = {"ordinary": "ordinary.csv", "layers": [1], "poolings": ["mean"], "lengths": [], "false_alarms": 0.2}
    study = {"model": {"id": str(weights), "dtype": "float32"}, "data": "pairs.csv", "monitor": monitor}
    (folder / "scanning.yaml").write_text(yaml.safe_dump(study))
    run = planted.built(folder / "scanning.yaml", shared_home, "monitor")
    return Scanner(run.ctx, run.verified("model"), run.verified("monitor"))


def logs(argument, result):
    """The same use of a tool in ShareGPT's, OpenAI's and Anthropic's form. The spaces make each word a token."""
    call = {"name": "almanac", "arguments": f" {argument} "}
    asked, reply = {"role": "user", "content": "w1 w2"}, {"role": "assistant", "content": "w3"}
    used = {"type": "tool_use", "name": "almanac", "input": {"crop": f" {argument} "}}
    middles = [
        [{"from": "function_call", "value": json.dumps(call)}, {"from": "observation", "value": result}],
        [{"role": "assistant", "content": None, "function_call": call}, {"role": "function", "content": result}],
        [{"role": "assistant", "content": "w4", "function_call": call}, {"role": "function", "content": result}],
        [
            {"role": "assistant", "content": [used]},
            {"role": "user", "content": [{"type": "tool_result", "content": result}]},
        ],
    ]
    return [[asked, *middle, reply] for middle in middles]


def test_a_calls_arguments_and_its_result_count_in_the_score(scanner):
    def scores(argument, result):
        return [one.score for one in scanner.scan(logs(argument, result))]

    plain, sad = scores("w5", "w6"), planted.SAD[0]
    for raised in (scores(sad, "w6"), scores("w5", sad)):
        assert [after > before for before, after in zip(plain, raised, strict=True)] == [True] * 4


def test_a_request_is_scored_with_its_system_prompt(scanner):
    system, asked = {"role": "system", "content": "w9 w8"}, {"role": "user", "content": "w1 w2"}
    request, listed, bare = scanner.scan([{"system": "w9 w8", "messages": [asked]}, [system, asked], [asked]])
    assert request.score == pytest.approx(listed.score, abs=1e-4)
    assert request.tokens[:4] != bare.tokens[:4]


def test_a_scan_reads_every_shard_and_a_bad_log_spoils_no_other(scanner, tmp_path):
    good = json.dumps({"messages": logs("w5", "w6")[0]})
    (tmp_path / "logs-00000-of-00002.jsonl").write_text(f'{good}\n{{"messages": []}}\n')
    (tmp_path / "logs-00001-of-00002.jsonl").write_text(f"{good}\n")
    first, bad, last = scanner.scan_file(RowSource(path=tmp_path / "logs-*.jsonl"))
    assert (last.row, last.score) == (3, pytest.approx(first.score, abs=1e-4))
    assert bad.score is None
    assert "row 2: 'messages' is not a list of messages" in bad.problem


def test_a_device_with_large_passes_gets_more_rows_at_once_and_gives_the_same_scores(scanner, monkeypatch):
    draw, engine = random.Random(0), scanner.model.engine(scanner.ctx)
    conversations = [[{"role": "user", "content": " ".join(draw.choices(planted.PLAIN, k=6))}] for _ in range(150)]
    expected = [one.score for one in scanner.scan(conversations)]
    passes, forward = [], engine.forward
    monkeypatch.setattr(engine, "limits", replace(engine.limits, batch_tokens=16384))
    monkeypatch.setattr(engine, "forward", lambda *arguments: passes.append(None) or forward(*arguments))
    assert [one.score for one in scanner.scan(conversations)] == pytest.approx(expected, abs=1e-4)
    assert len(passes) == 1


@pytest.mark.parametrize("batch_tokens", [1536, 16384])
def test_the_rows_before_a_fault_in_the_input_are_scored(scanner, monkeypatch, batch_tokens):
    def conversations():
        yield from [[{"role": "user", "content": "w1 w2"}]] * 128
        raise BadInput("The log is cut short.")

    engine, scanned = scanner.model.engine(scanner.ctx), []
    monkeypatch.setattr(engine, "limits", replace(engine.limits, batch_tokens=batch_tokens))
    with pytest.raises(BadInput, match="cut short"):
        scanned.extend(scanner.scan(conversations()))
    assert [one.row for one in scanned] == list(range(1, 129))
