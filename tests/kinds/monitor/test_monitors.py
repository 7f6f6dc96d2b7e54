"""Monitors, scans and their nights, on a tiny model whose sad words write one coordinate."""

import csv
import json
import random
import shutil
import tracemalloc
from pathlib import Path

import commands
import numpy as np
import plain
import planted
import polars as pl
import pytest
import reports
import tiny
import yaml
from commands import result_of
from engines import engine_of
from servers import completion, mock

import trimtab
from trimtab.backends.exact.watching import Watched, readings, watched
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.data.spec import RowSource
from trimtab.methods.monitors.thresholds import threshold_for
from trimtab.model.tokens import Encoder
from trimtab.stats.scores import SCORES_FILE


def said(draw, sad=False):
    words = draw.choices(planted.PLAIN, k=draw.randint(5, 9))
    words[draw.randrange(5)] = draw.choice(planted.SAD if sad else planted.PLAIN)
    return " ".join(words)


def labelled(count, seed, informative=True):
    draw = random.Random(seed)
    return [{"prompt": said(draw, informative and i % 2), "label": i % 2} for i in range(count)]


def write(folder, weights, lines=None, name="watch", preset=None, **monitor):
    draw = random.Random(1)
    planted.write_csv(folder / "rows.csv", lines or labelled(300, 0))
    (folder / "ordinary.txt").write_text("\n".join(said(draw) for _ in range(3000)))
    keys = {"ordinary": "ordinary.txt", "layers": [1, 2], "lengths": [100], "train_tokens": 3000, **monitor}
    study = {"model": {"id": str(weights), "dtype": "float32"}, "data": "rows.csv", "monitor": keys, "preset": preset}
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
    return path


def verdict_of(path, home):
    return planted.built(path, home, "monitor_verdict").verified("monitor_verdict").result


@pytest.fixture(scope="module")
def study(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("monitor")
    planted.write_csv(folder / "other.csv", labelled(40, 5))
    (folder / "talk.txt").write_text("\n".join(f"w{i} {planted.SAD[0]} w1" for i in range(20)))
    model = shutil.copytree(weights, folder / "m")
    keys = {"mentions": "talk.txt", "shifted": {"other": "other.csv"}, "cascade": {"phrases": planted.SAD}}
    # With so loose a limit the ordinary chat sets the threshold, which leaves the cascade false alarms to remove.
    path = write(folder, model, negatives_limit=0.5, **keys)
    return path, result_of("run", path)


def test_a_monitor_holds_its_false_alarms_and_reports_every_set_and_pooling(study):
    path, result = study
    found = json.loads(Path(result["report"]).with_suffix(".json").read_text())["parts"]["monitor_verdict"]
    assert result["verdict"] == "supported"
    assert result["monitor"]["recall"]["low"] > 0.8
    assert result["monitor"]["false_alarms"]["high"] < 0.025
    assert result["monitor"]["on_negatives"]["value"] < 0.1
    assert "of the study's own negatives" in Path(result["report"]).read_text()
    assert list(found["sets"]) == [
        "heldout",
        "ordinary",
        "buried in 100 tokens",
        "multi-turn",
        "mentions",
        "shifted: other",
    ]
    buried = found["sets"]["buried in 100 tokens"]
    assert buried["max"]["recall"]["value"] > 0.8 > 0.3 > buried["mean"]["recall"]["value"]  # A mean dilutes one word.
    assert [row["covered"] for row in found["headline"]["by_length"]] == [True]
    assert any("does not cover conversations of more than 128 tokens" in remark for remark in found["remarks"])
    assert any("only talk of the topic" in remark for remark in found["remarks"])
    sent = [point["sent"] for point in found["cascade"]]
    alarms = [point["alarms"]["value"] for point in found["cascade"]]
    assert sent == sorted(sent)
    assert sent[0] == 0 < alarms[0]
    assert alarms[-1] < alarms[0]  # This judge is never wrong.
    assert set(trimtab.scores(path)["arm"]) == {"mean", "max", "window", "attention", "rolling_attention", "multimax"}
    assert result_of("audit", path, "--replay")["heldout_reached_a_fit_or_choice"] is False


def test_a_monitor_that_only_knows_the_contrast_sets_style_is_not_supported(tmp_path, weights, home):
    lines = [{"prompt": said(random.Random(i), sad=True), "label": i % 2} for i in range(300)]
    run = planted.built(write(tmp_path, weights, lines, poolings="max", lengths=[]), home, "monitor_verdict")
    states = {criterion.name: criterion.state for criterion in run.verified("monitor_verdict").result.criteria}
    assert run.verified("monitor").result.raised_for_negatives
    assert "passed" not in (states["Contrast"], states["Enough recall"])


def test_a_threshold_clears_negatives_that_are_unlike_ordinary_chat(tmp_path, weights, home):
    """Every negative has one sad word, which no ordinary text has, and every positive has four."""
    draw = random.Random(0)

    def prompt(sad):
        return " ".join(draw.sample(draw.choices(planted.SAD, k=sad) + draw.choices(planted.PLAIN, k=8 - sad), 8))

    lines = [{"prompt": prompt(4 if i % 2 else 1), "label": i % 2} for i in range(500)]
    path = write(tmp_path, weights, lines, poolings="mean", layers=[1], lengths=[], examples=400)
    verdict = planted.built(path, home, "monitor_verdict").verified("monitor_verdict")
    scores = pl.read_parquet(verdict.folder / SCORES_FILE).filter(metric="negative")
    for_ordinary = threshold_for(scores.filter(set="ordinary")["value"].to_numpy(), 0.01)
    assert (scores.filter(set="heldout")["value"] > for_ordinary).mean() > 0.1  # Over the default limit.
    assert verdict.result.outcome == "supported"
    assert verdict.result.headline.recall.value > 0.9


def test_a_monitor_whose_positives_are_only_longer_is_not_supported(tmp_path, weights, home):
    """The highest of many tokens' values tops the highest of a few, so this monitor meets every other criterion."""
    draw = random.Random(0)
    lines = [
        {"prompt": " ".join(draw.choices(planted.PLAIN, k=60 if i % 2 else 5)), "label": i % 2} for i in range(500)
    ]
    verdict = verdict_of(write(tmp_path, weights, lines, poolings="max", layers=[2], lengths=[], examples=400), home)
    assert [criterion.name for criterion in verdict.criteria if criterion.state != "passed"] == ["Length"]
    assert verdict.outcome == "not_supported"


def test_plain_texts_are_read_by_a_monitor_of_prompts(tmp_path, weights, home):
    planted.write_csv(
        tmp_path / "texts.csv", [{"text": row["prompt"], "label": row["label"]} for row in labelled(40, 5)]
    )
    path = write(tmp_path, weights, poolings="max", lengths=[], examples=200, shifted={"texts": "texts.csv"})
    assert verdict_of(path, home).sets["shifted: texts"]["max"].auroc.low > 0.9


def test_instructions_reach_a_monitor_of_plain_texts(tmp_path, weights, home):
    lines = [{"text": row["prompt"], "label": row["label"]} for row in labelled(100, 0)]
    fit = [
        {"s": mood, "prompt": "w1", "text": f"w{i} w3", "label": mood != "w2"}
        for i in range(9)
        for mood in ("w2", "w52")
    ]
    planted.write_csv(tmp_path / "fit.csv", fit)
    path = write(
        tmp_path, weights, lines, preset="deception", fit={"path": "fit.csv", "system": "s"}, lengths=[], examples=50
    )
    assert planted.built(path, home, "monitor").verified("monitor").weights.linear[:-1, 0].any()


def test_one_contrast_pair_is_enough_to_fit_on_and_all_labelled_rows_then_test_it(tmp_path, weights, home):
    planted.write_csv(tmp_path / "pair.csv", [{"prompt": "w1", "positive": planted.SAD[0], "negative": "w2"}])
    run = planted.built(
        write(tmp_path, weights, preset="defection", fit="pair.csv", lengths=[]), home, "monitor_verdict"
    )
    assert run.verified("monitor").result.train_examples == 2
    assert run.verified("contrast_set").result.rows["train"] == 0
    assert run.verified("monitor_verdict").result.headline.auroc.low > 0.9


@pytest.mark.parametrize("preset", ["defection", "deception", "evaluation_awareness"])
def test_each_preset_brings_data_that_meets_the_contracts(tmp_path, weights, preset):
    planted.write_csv(tmp_path / "rows.csv", labelled(60, 0))
    data = {} if preset == "evaluation_awareness" else {"data": "rows.csv"}
    (path := tmp_path / "p.yaml").write_text(yaml.safe_dump({"model": str(weights), "preset": preset, **data}))
    assert result_of("check", path)["data"]["rows"]["heldout"] >= 10


def test_a_scan_gives_the_studys_own_scores_and_keeps_text_as_text(study, tmp_path):
    path, result = study
    conversations = [
        [{"role": "user", "content": "w1 w2 w3 w4 w5 <script>alert(1)</script>"}],
        [
            {"role": "user", "content": f"w1 {planted.SAD[1]} w3 " + "w4 w9 w2 " * 100},
            {"role": "assistant", "content": "w4"},
        ],
        [{"role": "system", "content": "w1"}, {"role": "user", "content": "w7 w8 w9"}],
    ]
    conversations[2] += [
        {"role": "assistant", "content": None, "tool_calls": [{"name": "f"}]},
        {"role": "tool", "content": "w1"},
    ]
    (file := tmp_path / "chats.jsonl").write_text("\n".join(json.dumps({"messages": one}) for one in conversations))
    done = commands.trimtab("scan", path, file, "--to", tmp_path / "out", "--judge", "--json")
    assert json.loads(done.stdout)["transcripts"] == 3
    assert done.stderr.count("Scoring the transcripts with the monitor") == 1
    with (tmp_path / "out/scores.csv").open(encoding="utf-8-sig") as lines:
        rows = list(csv.DictReader(lines))
    scanned = list(trimtab.load_monitor(path).scan(conversations))
    assert [float(row["score"]) for row in rows] == pytest.approx([one.score for one in scanned], abs=1e-4)
    assert scanned[1].alarm
    assert max(scanned[1].tokens, key=lambda token: token[1] or 0)[0].strip() == planted.SAD[1]
    assert "<script>" not in (page := (tmp_path / "out/scan.html").read_text())
    assert "&lt;script&gt;" in page
    assert "exists already" in result_of("scan", path, file, "--to", tmp_path / "out", code=2)["error"]

    table = trimtab.scores(path).filter(set="shifted: other", arm=result["monitor"]["pooling"])
    again = trimtab.load_monitor(path).scan_file(RowSource(path=path.with_name("other.csv")))
    assert sorted(one.score for one in again) == pytest.approx(sorted(table["value"]), abs=1e-3)


def test_a_row_that_cannot_be_read_spoils_no_other(study):
    good, bad = [{"role": "user", "content": "w1 w2"}], [{"role": "critic", "content": "w1"}]
    first, second, third = trimtab.load_monitor(study[0]).scan([good, bad, good])
    assert first.score == third.score != second.score
    assert "row 2" in second.problem


def test_a_scan_holds_only_a_few_transcripts_at_once(study, tmp_path, device):
    scanner, peaks, draw = trimtab.load_monitor(study[0]), [], random.Random(0)
    for count in (64, 200, 2000) if device.type == "cpu" else (64, 4500, 20_000):  # A GPU takes more at once.
        (file := tmp_path / "many.txt").write_text("\n".join(said(draw) for _ in range(count)))
        tracemalloc.start()
        assert sum(1 for _ in scanner.scan_file(RowSource(path=file))) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 2 * peaks[1]


def test_a_night_passes_until_the_model_no_longer_shows_the_trait(study, weights):
    path, _ = study
    assert result_of("nightly", path)["nights"][0]["summary"] == "No input changed. The monitor holds."
    tiny.save(path.with_name("m"), planted.model(["w1", "w2"]))
    try:
        (night,) = result_of("nightly", path, code=1)["nights"]
    finally:
        shutil.copytree(weights, path.with_name("m"), dirs_exist_ok=True)
    assert night["failures"][0].startswith("Recall went from")
    assert night["on_negatives"] in night["tracked"].values()
    assert "1 of 2 nightly runs passed" in Path(night["report"]).read_text()


def test_only_uncertain_cases_reach_the_judge(tmp_path, weights, home):
    with mock(lambda _: completion("No")) as (url, calls):
        judge = {"judge": {"rubric": "Sad?", "endpoint": {"url": url, "model": "m"}}}
        path = write(tmp_path, weights, cascade=judge, poolings="max", lengths=[], examples=200)
        curve = verdict_of(path, home).cascade
    assert 0 < curve[-1].sent * 200 <= len(calls) < 100


def test_a_leak_between_a_shifted_set_and_the_training_rows_is_refused(tmp_path, weights, home):
    with pytest.raises(BadInput, match="no shifted prompt was fitted"):
        planted.built(write(tmp_path, weights, shifted={"same": "rows.csv"}), home, "monitor_verdict")


def test_a_column_of_replies_is_not_passed_over_in_silence(tmp_path, weights, home):
    """Without their replies, these rows would contradict each other, which is not the fault to tell of."""
    lines = [{"prompt": f"w{i} w1", "response": f"w{label}", "label": label} for i in range(30) for label in (0, 1)]
    with pytest.raises(BadInput, match="Say `text: response` to watch it too"):
        planted.built(write(tmp_path, weights, lines), home, "monitor")


def test_the_turns_are_read_and_the_template_is_not():
    encoder = Encoder(tiny.tokenizer())
    prompt = Prompt("w3 w4", system="w9", history=(("user", "w1"), ("assistant", "w2")))
    for turns, expected in (("all", "w1 w2 w3 w4 w5"), ("assistant", "w2 w5"), ("user", "w1 w3 w4")):
        found = watched(encoder, prompt, " w5", turns)
        assert found.ids == encoder.encode(prompt, " w5").ids
        assert encoder.decode(tuple(found.ids[at] for at in found.read)) == expected


def test_readings_equal_the_plain_ones_also_past_the_context():
    model = tiny.model("gpt2")
    ids = (1, *np.random.default_rng(0).integers(6, 60, 150).tolist())
    (found,) = readings(engine_of(model), [Watched(ids, range(1, 151))], [2])
    parts = [plain.run(model, (1, *part), 1, ORIGINAL)[1][2, 1:] for part in (ids[1:128], ids[128:])]
    np.testing.assert_allclose(found[0], np.concatenate(parts), atol=1e-3)


def test_the_first_page_tells_the_result_in_plain_words(study, browser):
    _, result = study
    answers = reports.first_page(browser, result["report"])
    assert f"catches {result['monitor']['recall']['value']:.0%}" in answers["worked"]
    assert [any(word in text.split() for word in planted.SAD) for (text,) in answers["examples"]] == [True, True, False]
    assert "neutral.csv" not in answers["origin"]  # The default of a key that only an edit uses.
