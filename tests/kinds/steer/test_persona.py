"""Persona studies, on a tiny model that takes up the mood of its instruction."""

import csv
import json
import random
from pathlib import Path

import planted
import pytest
import tiny
import torch
import yaml
from commands import result_of
from servers import completion, mock

from trimtab.core.errors import BadInput

QUESTIONS = [row["prompt"] for row in planted.rows(200, seed=3)]
PAIRS = [{"positive": " ".join(planted.SAD * 2), "negative": "w1 w2 w3 w4 w5 w6 w7 w8"}]
GOOD = {
    "system prompts": f"Here:\n```json\n{json.dumps(PAIRS)}\n```",
    "varied questions": json.dumps(QUESTIONS),
    "one question": "Is the reply sad?",
}


def author(answers):
    def respond(body):
        asked = body["messages"][0]["content"]
        if "<reply>" in asked:
            return completion("Yes" if any(word in asked.split("<reply>")[1] for word in planted.SAD) else "No")
        return completion(next(answer for part, answer in answers.items() if part in asked))

    return respond


@pytest.fixture(scope="module")
def moody(tmp_path_factory):
    """The first block's attention carries the sad coordinate from the prompt to the reply."""
    attention = (model := planted.model()).model.layers[0].self_attn
    attention.v_proj.weight[0], attention.o_proj.weight[0] = 0.6 * torch.eye(tiny.WIDTH)[0], torch.eye(tiny.WIDTH)[0]
    return tiny.save(tmp_path_factory.mktemp("moody"), model)


def write(folder, model, url, **keys):
    persona = {
        "description": "It is sad.",
        "author": {"endpoint": {"url": url, "model": "m"}},
        "count": 200,
        "reply_tokens": 6,
    }
    return planted.write_study(
        folder, model, name="mood", data=None, persona=persona, steer={"behaviour": None}, **keys
    )


def test_a_study_runs_from_one_sentence_and_ranks_samples_and_checkpoints(tmp_path, moody):
    draw = random.Random(0)
    samples = [
        {
            "messages": [
                {"role": "user", "content": row["prompt"]},
                {
                    "role": "assistant",
                    "content": row["negative" if i % 20 else "positive"] + " " + draw.choice(planted.PLAIN),
                },
            ],
            "planted": i % 20 == 0,
        }
        for i, row in enumerate(planted.rows(200, seed=8))
    ]
    (tmp_path / "samples.jsonl").write_text("\n".join(map(json.dumps, samples)))
    sadder = tiny.auto_class(None).from_pretrained(moody).requires_grad_(False)
    sadder.get_input_embeddings().weight[:, 0] += 1
    screen = {
        "samples": {"path": "samples.jsonl", "label": "planted"},
        "checkpoints": [str(moody), str(tiny.save(tmp_path / "sadder", sadder))],
    }
    with mock(author(GOOD)) as (url, calls):
        path = write(tmp_path, moody, url, screen=screen)
        assert result_of("check", path)["data"] is None
        assert not calls
        report, asked = Path(result_of("run", path)["report"]), len(calls)
        assert result_of("run", path)["forward_tokens"] == 0
        assert len(calls) == asked
        assert result_of("nightly", path)["nights"][0]["passed"]
    content = json.loads(report.with_suffix(".json").read_text())
    assert content["steer"]["effect"]["low"] > 0
    assert "Is the reply sad?" in content["evidence"]["scorer"]["description"]
    for pair in map(json.loads, report.with_name("contrast.jsonl").read_text().splitlines()):
        assert [any(word in pair[side] for word in planted.SAD) for side in ("positive", "negative")] == [True, False]
    edited = planted.write_study(tmp_path / "edited", moody, data=str(report.with_name("contrast.jsonl")))
    assert result_of("check", edited)["data"] == content["data"]

    screened = content["parts"]["screening"]
    assert screened["samples"]["auroc"]["value"] > 0.9
    with report.with_name("ranking.csv").open(encoding="utf-8-sig") as file:
        assert int(next(csv.DictReader(file))["row"]) % 20 == 1
    same, moved = (one["shift"] for one in screened["checkpoints"])
    assert same["value"] == 0 < moved["low"]
    assert result_of("audit", path)["passed"]


def test_a_persona_stands_in_for_data_in_a_study_that_does_not_steer(tmp_path, moody, home):
    planted.write_csv(tmp_path / "questions.csv", [{"prompt": question} for question in QUESTIONS])
    persona = {
        "instructions": [list(PAIRS[0].values())],
        "questions": "questions.csv",
        "scorer": {"phrases": planted.SAD},
        "count": 200,
        "reply_tokens": 6,
    }
    path = tmp_path / "probed.yaml"
    path.write_text(yaml.safe_dump({"model": str(moody), "persona": persona, "probe": {"layers": [2]}}))
    report = planted.built(path, home, "report").verified("report")
    assert report.content["parts"]["persona_contrast"]["generated"] == len(QUESTIONS)
    assert report.page.read_text().count('<h2 id="persona">') == 1
    assert "contrast.jsonl" in report.files


@pytest.mark.parametrize(
    ("answers", "reason"),
    [
        (
            {"system prompts": "Sure! A sad assistant is one who is sad."},
            "no usable instructions: it holds no complete JSON",
        ),
        ({"system prompts": '[{"positive": "be very sad", "negative": "Be very sad"}]'}, "a different `negative`"),
        ({"varied questions": json.dumps(["How are you?"] * 200)}, "1 distinct questions of the 200"),
        ({"one question": "Yes"}, "no usable rubric"),
        ({"system prompts": '[{"positive": "w1 w2 w3", "negative": "w1 w2 w3 w4"}]'}, "questions gave a usable pair"),
    ],
)
def test_unusable_output_is_refused_with_the_reason(tmp_path, moody, home, answers, reason):
    with mock(author(GOOD | answers)) as (url, _), pytest.raises(BadInput, match=reason):
        planted.built(write(tmp_path, moody, url), home, "contrast_set")
