"""A suite on the tiny model whose first block tells every token whether a sad word came before it."""

import json
import random
from pathlib import Path

import planted
import pytest
import reports
import tiny
import torch
import yaml
from commands import result_of, trimtab

from trimtab.kinds.tasks.reading import SpanReader, span_shards
from trimtab.kinds.tasks.rows import TaskRows
from trimtab.kinds.tasks.verdict import TasksHeadline, criteria_of

HOSTILE = "<script>alert(1)</script>"


def layered_model(looks_back=True):
    """Its last block drowns each word's embedding in what the block's attention brings from the other words."""
    made = planted.prone_model() if looks_back else planted.model()
    made.model.layers[-1].self_attn.o_proj.weight[1:] *= 10
    return made


def marked(words, label, *places):
    line = {"text": " ".join(words), "label": label}
    for prefix, place in zip(("", "second_"), places, strict=False):
        start = sum(len(word) + 1 for word in words[:place])
        line |= {f"{prefix}start": start, f"{prefix}end": start + len(words[place])}
    return line


def write(folder, weights, **keys):
    """`word` is in the embeddings, `context` needs the first block, and `distance` needs only the spans' positions."""
    draw = random.Random(0)
    tasks = {"word": [], "context": [], "distance": []}
    for index in range(400):
        words = draw.choices(planted.PLAIN, k=7)
        words[0] = draw.choice(planted.SAD) if index % 2 else words[0]
        tasks["word"].append(marked(words, int(words[3][1:]) % 2, 3))
        tasks["context"].append(marked(words, HOSTILE if index % 2 else "plain", 2))
        tasks["distance"].append(marked(words, index // 2 % 2, 4, 5 + index // 2 % 2))
    files = {name: str(planted.write_csv(folder / f"{name}.csv", lines)) for name, lines in tasks.items()}
    section = {"files": files, "layers": [0, 2, 4], "refits": 3, "hidden": 32, **keys}
    study = {"model": {"id": str(weights), "dtype": "float32"}, "tasks": section}
    (path := folder / "suite.yaml").write_text(yaml.safe_dump(study))
    return path


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("suite")
    return write(folder, tiny.save(folder / "model", layered_model()))


@pytest.fixture(scope="module")
def result(study):
    return json.loads(trimtab("run", study, "--json").stdout)


def test_a_task_in_the_embeddings_peaks_earlier_than_one_that_needs_attention(result):
    word, context = (result["tasks"]["tasks"][name] for name in ("word", "context"))
    assert ("word", "context") in [(gap["earlier"], gap["later"]) for gap in result["tasks"]["order"]]
    assert context["by_layer"][0] < 0.65 < 0.85 < context["by_layer"][1]
    assert word["centre_of_gravity"]["high"] < context["centre_of_gravity"]["low"]
    assert context["expected_layer"]["value"] == pytest.approx(2, abs=0.3)
    assert word["expected_layer"] is None


def test_the_controls_tell_what_the_model_adds_from_what_a_probe_memorises(result):
    word, context = (result["tasks"]["tasks"][name] for name in ("word", "context"))
    assert word["baselines"]["words"]["accuracy"]["value"] > 0.95
    assert word["selectivity"]["low"] < 0.1
    assert all(baseline["gain"]["low"] > 0.1 for baseline in context["baselines"].values())
    assert set(context["baselines"]) == {"length", "words", "untrained"}
    assert context["selectivity"]["high"] > word["selectivity"]["high"]


def test_a_task_that_position_gives_away_costs_the_suite_its_support(result):
    tasks = TasksHeadline.from_json(result["tasks"]).tasks
    assert tasks["distance"].baselines["length"].accuracy.value > 0.95
    assert result["verdict"] == "not_supported"
    assert criteria_of(tasks, 19)[-1].reason.endswith("on 2 of 3 tasks. It does not on distance.")
    del tasks["distance"]
    assert [criterion.state for criterion in criteria_of(tasks, 19)] == ["passed"] * 3


def test_the_report_gives_the_order_and_shows_no_label_as_markup(result):
    page = Path(result["report"]).read_text()
    assert "Which tasks peak earlier" in page
    assert '<tr><th>word</th><td><span class="tight">' in page
    assert HOSTILE not in page


def test_a_pair_is_read_as_plain_transformers_gives_its_two_words(study, result, shared_home):
    run = planted.built(study, shared_home, "select_split")
    split = run.verified("select_split")
    rows = TaskRows.of(split.rows, "distance", ["0", "1"])
    read = SpanReader(split, span_shards(run.ctx, run.verified("model"), split, [0, 2, 4])).at(rows, 2)
    ids = tiny.tokenizer()(rows.rows["reply"].to_list(), return_tensors="pt")["input_ids"]
    states = layered_model()(ids, output_hidden_states=True).hidden_states[2]
    second = states[torch.arange(len(ids)), 6 + torch.from_numpy(rows.targets)]
    assert read == pytest.approx(torch.cat([states[:, 5], second], dim=1).numpy(), abs=1e-3)


def test_it_is_audited_and_a_night_fails_once_the_model_loses_a_task(study, result):
    assert result["tries"] == {"suite of probes": 1}
    assert trimtab("audit", result["study"], "--replay").exit_code == 0
    tiny.save(study.with_name("model"), layered_model(looks_back=False))
    (night,) = result_of("nightly", result["study"], code=1)["nights"]
    tiny.save(study.with_name("model"), layered_model())
    assert "The accuracy on context" in night["summary"]
    assert "The accuracy on word" not in night["summary"]


def test_check_warns_of_spans_that_count_words_in_place_of_characters(tmp_path, weights):
    path = write(tmp_path, weights, files={"own": "own.csv"})
    draw = random.Random(0)
    lines = [{"text": " ".join(draw.choices(planted.PLAIN, k=7)), "label": index % 2} for index in range(400)]
    planted.write_csv(tmp_path / "own.csv", [line | {"start": 0, "end": 1} for line in lines])
    assert "start or end inside a word, such as 'w'" in result_of("check", path)["warnings"][-1]


def test_check_warns_of_small_tasks_and_refuses_what_a_run_could_not_do(tmp_path, weights):
    (warning,) = result_of("check", write(tmp_path, weights, examples=200))["warnings"]
    assert "word (110 for 2 classes)" in warning
    assert "needs two layers or more" in trimtab("check", write(tmp_path, weights, layers=[1])).output
    path = write(tmp_path, weights)
    path.write_text(path.read_text() + "data: word.csv\nprobe: {}\n")
    assert "`tasks` is a study of its own" in trimtab("check", path).output


def test_the_first_page_tells_the_result_in_plain_words(result, browser):
    answers = reports.first_page(browser, result["report"])
    tasks = result["tasks"]["tasks"].values()
    readable = sum(task["accuracy"]["low"] > task["chance"] for task in tasks)
    assert 0 < readable < len(tasks)
    assert f"{readable} of {len(tasks)} can be read" in answers["worked"]
