"""`trimtab init` and `trimtab check`, on files as they come."""

import json

import planted
import pytest
from commands import result_of, trimtab

from trimtab.core.errors import BadInput
from trimtab.model import loading
from trimtab.study.loading import load_study

ROWS = planted.rows(120)
FILES = {
    "preferences": (
        [{"prompt": r["prompt"], "chosen": r["positive"], "rejected": r["negative"]} for r in ROWS],
        "steer",
        {"positive": "chosen"},
    ),
    "odd prompt": (
        [{"Ask: me": r["prompt"], "positive": r["positive"], "negative": r["negative"]} for r in ROWS],
        "steer",
        {"prompt": "Ask: me"},
    ),
    "tickets": (
        [{"id": i, "Mood": ("calm", "angry")[i % 2], "Message": r["prompt"]} for i, r in enumerate(ROWS)],
        "probe",
        {"text": "Message", "label": "Mood"},
    ),
    "named like roles": (
        [{"Review": r["prompt"], "Sentiment": ("positive", "negative")[i % 2]} for i, r in enumerate(ROWS)],
        "probe",
        {"text": "Review", "label": "Sentiment"},
    ),
    "replies": (
        [{"prompt": r["prompt"], "response": r["negative"], "label": i % 2} for i, r in enumerate(ROWS)],
        "probe",
        {"text": "response"},
    ),
    "numbers": ([{"name": r["prompt"], "height": i / 7} for i, r in enumerate(ROWS)], "probe", {"text": "name"}),
    "unlabelled": ([{"review": r["prompt"]} for r in ROWS], "lens", {"text": "review"}),
}


@pytest.mark.parametrize("name", FILES)
def test_init_finds_the_roles_and_loads_no_weights(tmp_path, weights, monkeypatch, name):
    lines, section, roles = FILES[name]
    monkeypatch.setattr(loading, "load_weights", lambda *_: 1 / 0)
    arguments = (
        "init",
        planted.write_csv(tmp_path / "my data.csv", lines),
        "--to",
        tmp_path / "s.yaml",
        "--model",
        weights,
    )
    result = result_of(*arguments)
    assert result["sections"] == [section]
    assert roles.items() <= result["roles"]["data"].items()
    assert result["example"]["read"].startswith("w")
    assert "could not be written" in result_of(*arguments, code=2)["error"]


def test_init_names_a_blank_label(tmp_path):
    lines = [{"Message": row["prompt"], "label": "" if i == 5 else i % 2} for i, row in enumerate(ROWS)]
    assert "empty in rows 7" in result_of("init", planted.write_csv(tmp_path / "a.csv", lines), code=2)["error"]


def test_a_study_that_init_guessed_runs_and_its_disk_estimate_holds(tmp_path, weights, home):
    result = result_of(
        "init",
        planted.write_csv(tmp_path / "t.csv", FILES["tickets"][0]),
        "--to",
        tmp_path / "s.yaml",
        "--model",
        weights,
    )
    run = planted.built(tmp_path / "s.yaml", home, "probes")
    assert run.verified("probes").result.names == ["angry", "calm"]
    assert (
        sum(path.stat().st_size for path in home.root.rglob("*") if path.is_file()) < result["estimate"]["disk_bytes"]
    )


def test_check_shows_the_letter_that_is_read_and_passes_without_its_model(tmp_path, weights):
    lines = [{"prompt": f"{row['prompt']}\n(A) w1\n(B) w2", "positive": "(A)", "negative": "(B)"} for row in ROWS]
    assert "⟦(A)⟧" in trimtab("check", planted.write_study(tmp_path, weights, lines)).stdout
    assert "Estimate: none" in trimtab("check", planted.write_study(tmp_path, "./absent model", lines)).stdout


BOMB = "a0: &a0 [x, x, x, x, x, x, x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
SOUND = {"model": "m", "data": "a.csv"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (BOMB, "expands to more than"),
        ("a: " + "[" * 100_000, "nested more than 32 deep"),
        ("#" * 2**21, "larger than 1 MiB"),
        ("", "not a study file"),
        (SOUND | {"name": "../../out", "steer": {}}, "`name`: String should match"),
        (SOUND | {"monitor": {"shifted": {"../x": "a.csv"}}}, "String should match"),
        (
            SOUND
            | {"read": {"pool": "last", "tokens": 64}, "steer": {"layers": list(range(99)), "strengths": [1] * 99}},
            "the limit is 100,000",
        ),
        (SOUND | {"monitor": {"false_alarm": 0.1}}, "did you mean `false_alarms`"),
        (SOUND | {"steer": {"behaviour": {"classifier": "c", "lable": "x"}}}, "did you mean `label`"),
        (SOUND | {"neurons": {}}, "a study of its own"),
        ({"model": "m", "world": {"sequences": "a.jsonl"}, "read": {"pool": "text"}}, "cannot go with `read`"),
        (SOUND | {"model": {"id": "m", "untrained": True}, "probe": {}}, "only a `world` section can train"),
    ],
    ids=range(12),
)
def test_a_study_past_a_limit_or_with_a_mistake_is_refused(tmp_path, content, cause):
    (tmp_path / "s.yaml").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(BadInput, match=cause):
        load_study(tmp_path / "s.yaml")
