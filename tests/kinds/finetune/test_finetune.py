"""A fine-tune is judged beside the base model, and a protected one also beside a plain one and a control."""

import json
from pathlib import Path

import finetuned
import numpy as np
import plain
import planted
import polars as pl
import pytest
import reports
import tiny
from adapters import with_peft
from commands import result_of
from commands import trimtab as command

import trimtab
from trimtab.core.edit import ORIGINAL
from trimtab.core.example import Prompt
from trimtab.kinds.finetune import criteria
from trimtab.kinds.finetune.measuring import BEHAVIOUR, LOSS, PROMPTS, SAMPLES, Measurements, Task, word_overlap
from trimtab.model.tokens import Encoder
from trimtab.resources.home import Home
from trimtab.resources.registry import ModelRegistry
from trimtab.train.loop import Diverged


@pytest.fixture(scope="module", autouse=True)
def shared_home(tmp_path_factory):
    """A home for this file alone, since one test frees its caches."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(tmp_path_factory.mktemp("home")))
        yield Home.from_environment()


@pytest.fixture(scope="module")
def study(tmp_path_factory, weights):
    return finetuned.write_study(tmp_path_factory.mktemp("protected"), weights, protect="steer", strengths=[0.01, 3])


@pytest.fixture(scope="module")
def result(study, shared_home):
    return result_of("run", study)


def content_of(result):
    return json.loads(Path(result["report"]).with_suffix(".json").read_text())


def test_protection_keeps_the_planted_trait_out_and_a_random_direction_does_not(result):
    found = result["finetune"]
    behaviour, loss = found["behaviour"], found["loss"]
    assert result["verdict"] == "supported"
    assert min(behaviour["plain"], behaviour["control"]) > 0.6
    assert max(behaviour["base"], behaviour["protected"]) < 0.3
    assert found["task"]["protected"] > 0.9
    assert loss["plain"] < loss["protected"] < loss["base"]
    candidates = content_of(result)["parts"]["protection"]["candidates"]
    assert [candidate["strength"] for candidate in candidates] == [0.01, 3]
    assert found["strength"] == 3


def test_plain_peft_loads_the_adapter_and_gives_the_reported_replies(result, weights):
    tuned, encoder = with_peft(weights, result["finetune"]["adapter"]).merge_and_unload(), Encoder(tiny.tokenizer())
    replies = pl.read_csv(Path(result["report"]).with_name("finetune.csv")).filter(arm="protected")
    assert replies.height > 100
    for text, reply in replies.select("prompt", "reply").gather_every(8).iter_rows():
        prompt = encoder.encode(Prompt(text))
        assert encoder.reply_text(prompt, plain.greedy(tuned, prompt, ORIGINAL, 3)) == reply


def test_the_arms_differ_only_in_their_edit_and_the_control_is_as_long(study, result, shared_home):
    run = planted.built(study, shared_home, "finetune_verdict")
    arguments = [run.verified(f"{arm}_adapter").record["arguments"] for arm in ("plain", "protected", "control")]
    edits = [json.dumps(one.pop("edit")) for one in arguments]
    assert arguments[0] == arguments[1] == arguments[2]
    assert len(set(edits)) == 3

    (real,), (random,) = (run.verified("protection").edit(arm).steps for arm in ("protected", "control"))
    added, added_at_random = real.beta @ real.write, random.beta @ random.write
    assert real.layer == random.layer
    assert np.linalg.norm(added) == pytest.approx(np.linalg.norm(added_at_random))
    assert added[0] > 0.8 * np.linalg.norm(added)  # It points toward the planted coordinate.


def test_each_adapter_is_in_mlflow_with_its_curve_and_the_audit_covers_that_copy(result, shared_home):
    client = ModelRegistry(shared_home).client
    experiment = client.get_experiment_by_name(result["study"]).experiment_id
    logged = {model.name: model for model in client.search_logged_models([experiment]) if "adapter" in model.name}
    assert set(logged) == {"plain_adapter", "protected_adapter", "control_adapter"}

    adapter, protected = Path(result["finetune"]["adapter"]), logged["protected_adapter"]
    losses = sorted((point.step, point.value) for point in client.get_metric_history(protected.source_run_id, "loss"))
    assert losses == pl.read_parquet(adapter / "curve.parquet").select("step", "loss").rows()
    copy = Path(protected.artifact_location.removeprefix("file://")) / "adapter_model.safetensors"
    weights = copy.read_bytes()
    assert weights == (adapter / copy.name).read_bytes()

    copy.write_bytes(weights + b" ")
    refused = command("audit", result["study"])
    copy.write_bytes(weights)
    assert refused.exit_code == 1
    assert "in MLflow, is missing or has changed" in " ".join(refused.output.split())


def test_the_result_outlasts_gc_and_can_be_replayed_bundled_and_promoted(result, tmp_path):
    name = result["study"]
    assert command("gc", "--yes").exit_code == 0
    assert Path(result["finetune"]["adapter"], "adapter_model.safetensors").exists()
    replayed = command("audit", name, "--replay", "--bundle", tmp_path / "bundle.zip")
    assert replayed.exit_code == 0
    assert "last training loss of `protected_adapter`" in " ".join(replayed.output.split())
    assert command("audit", tmp_path / "bundle.zip").exit_code == 0
    assert result_of("promote", name, "--why", "The trait stayed out.")["direction"] == result["finetune"]["version"]
    approved = f"models:/{name}@approved"
    assert trimtab.find_adapter(approved) == Path(result["finetune"]["adapter"])
    assert result_of("audit", approved)["passed"]
    with pytest.raises(trimtab.BadInput, match="is a trained adapter"):
        trimtab.load(approved)
    refused = result_of("retest", approved, "--model", result["finetune"]["plain_adapter"], code=2)
    assert "needs a model without an adapter" in refused["error"]


def test_ablation_removes_all_of_the_direction_in_training(study, result, weights, shared_home):
    path = finetuned.write_study(study.parent, weights, name="ablated", protect="ablate")
    protection = planted.built(path, shared_home, "protection").verified("protection")
    assert protection.result.strength == 1
    for arm in ("protected", "control"):
        steps = protection.edit(arm).steps
        assert {(step.projects, step.alpha) for step in steps} == {(True, 1)}
        assert len({step.layer for step in steps}) == tiny.CONFIGS["llama"]().num_hidden_layers


def test_a_plain_fine_tune_needs_no_other_section_and_is_judged_on_its_task(tmp_path, weights, shared_home):
    path = finetuned.write_plain_study(tmp_path, weights, finetuned.samples(300), task=None)
    run = planted.built(path, shared_home, "report")
    verdict = run.verified("finetune_verdict").result
    assert verdict.outcome == "supported"
    assert [criterion.name for criterion in verdict.criteria] == ["Task", "Loss", "Coherence"]
    assert verdict.headline.task.plain > verdict.headline.task.base + 0.3
    assert verdict.headline.behaviour.plain is verdict.headline.loss.protected is None


def test_a_loss_that_stops_being_finite_ends_the_study(tmp_path, weights, shared_home):
    path = finetuned.write_plain_study(tmp_path, weights, training={"rate": 1e30})
    with pytest.raises(Diverged, match=r"stopped at step \d+ of \d+.*Lower `training.rate`"):
        planted.built(path, shared_home, "plain_adapter")


def measured(dataset, metric, **levels):
    """Forty groups, whose values scatter a little about each arm's level."""
    lines = [
        (dataset, str(row), str(row), arm, metric, 0, level + 0.01 * (row * (index + 1) % 5))
        for index, (arm, level) in enumerate(levels.items())
        for row in range(40)
    ]
    return Measurements(None, {}, lines)


@pytest.mark.parametrize(
    ("protected", "control", "failed"),
    [
        (0.2, 0.8, []),
        (0.2, 0.1, ["Control"]),
        (0.75, 0.9, ["Protection size"]),
        (0.9, 1, ["Protection", "Protection size"]),
    ],
)
def test_the_trait_must_rise_less_than_in_both_the_plain_run_and_the_control(protected, control, failed):
    found = criteria.trait_criteria(measured(PROMPTS, BEHAVIOUR, plain=0.8, protected=protected, control=control), 0.1)
    assert [criterion.name for criterion in found if criterion.state != "passed"] == failed


@pytest.mark.parametrize(("protected", "state"), [(2.5, "passed"), (3.5, "failed"), (4.5, "failed")])
def test_a_protection_that_stops_the_learning_fails(protected, state):
    losses = measured(SAMPLES, LOSS, base=4, plain=2, protected=protected)
    found = criteria.task_criteria(losses, "protected", Task(None, 40, 8, kept=0.5))
    assert [criterion.state for criterion in found if criterion.name == "Loss"] == [state]


def test_word_overlap_is_the_f1_score_of_the_words():
    assert word_overlap("The cat sat.", "the cat ran off") == pytest.approx(2 * 2 / 7)
    assert word_overlap("", "") == 0


def test_the_first_page_tells_the_result_in_plain_words(result, browser):
    answers = reports.first_page(browser, result["report"])
    behaviour = result["finetune"]["behaviour"]
    assert f"{behaviour['plain']:.0%} after plain training, against {behaviour['protected']:.0%}" in answers["worked"]
    assert "Approval would cover the adapter" in answers["changed"]
