"""Studies that learn their edit, on the tiny model with a planted concept."""

import json
from pathlib import Path

import adapters
import numpy as np
import plain
import planted
import pytest
import tiny
import torch
from commands import result_of

import trimtab
from trimtab.core.errors import BadInput
from trimtab.export import Export, runtimes_for
from trimtab.kinds.steer.learning import neutral_to_train_on, plan_after_training
from trimtab.kinds.steer.learning_data import given_pairs
from trimtab.kinds.steer.learning_spec import Learning
from trimtab.kinds.steer.plan import Plan
from trimtab.kinds.steer.spec import Sizes
from trimtab.model.tokens import Encoder
from trimtab.resources.home import Home
from trimtab.study.loading import load_study

QUICK = {"layers": [2], "finalists": 1}


@pytest.fixture(scope="module")
def own_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_HOME", str(tmp_path_factory.mktemp("learned")))
        yield Home.from_environment()


@pytest.fixture(scope="module")
def study(tmp_path_factory, weights):
    folder = tmp_path_factory.mktemp("reft")
    planted.write_csv(folder / "near.csv", [{"prompt": row["prompt"]} for row in planted.rows(12, seed=77)])
    steer = QUICK | {"learn": {"method": "reft", "steps": 12}, "ask": "w52 w53"}
    evaluate = {"prose": None, "neighbours": "near.csv"}
    return planted.write_study(folder, weights, planted.rows(200), name="reft", steer=steer, evaluate=evaluate)


@pytest.fixture(scope="module")
def result(study, own_home):
    return result_of("run", study)


def test_a_learned_map_beats_its_placebos_and_is_shown_beside_its_rivals_at_equal_kl(result):
    assert (result["verdict"], result["steer"]["placebo_p"]) == ("supported", 0.05)
    assert result["tried"][0]["draw"] == {"seed": 0, "placebos": 19}
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    arms = {arm["arm"]: arm for arm in content["evidence"]["arms"]}
    kl = {name: arm["kl"]["value"] for name, arm in arms.items()}
    assert kl["untrained mean difference"] == pytest.approx(kl["edit"], rel=0.3)
    asked = "asked in the user's turn"
    assert kl[f"edit, at the KL of being {asked}"] == pytest.approx(kl[asked], rel=0.5)
    assert np.median([kl[f"placebo {number}"] for number in range(1, 20)]) > 0.6 * kl["edit"]
    assert [one["prompts"] for one in content["parts"]["neighbour_damage"]["sets"]][:2] == [12, 16]
    page = Path(result["report"]).read_text()
    for words in ("Untrained mean difference", "On neighbouring prompts", "Training started from 2@reply"):
        assert words in page


def test_a_learned_map_is_applied_from_python_as_it_was_evaluated(result, weights):
    steering = trimtab.load("reft")
    (step,) = steering.edit.steps
    assert np.linalg.matrix_rank(step.write.T @ step.read) == 4
    model, ids = planted.model(), (1, 3, 10, 11, 12, 5, 20)
    expected, _ = plain.run(model, ids, 6, steering.edit)
    with steering.apply(model):
        applied = model(torch.tensor([ids])).logits[0]
    assert applied.numpy() == pytest.approx(expected.numpy(), abs=1e-4)
    assert not torch.allclose(applied, model(torch.tensor([ids])).logits[0], atol=0.01)


def test_it_is_promoted_audited_watched_and_retested_without_training_again(result, own_home, weights, tmp_path):
    trainings = set(own_home.store.root.glob("trained_edits/*"))
    result_of("promote", "reft", "--why", "good")
    result_of("gc", "--yes")
    assert result_of("nightly", "reft")["nights"][0]["passed"]
    tuned = adapters.random_adapter(weights, tmp_path / "tuned", scale=0.02)
    retested = result_of("retest", "reft", "--model", tuned)
    assert retested["steer"]["kl"] != result["steer"]["kl"]
    assert trimtab.load(retested["study"]).edit.identity == trimtab.load("reft").edit.identity
    assert result_of("audit", "reft")["passed"]
    assert set(own_home.store.root.glob("trained_edits/*")) == trainings


def test_a_learned_map_is_exported_only_as_safetensors(result, tmp_path):
    refused = result_of("export", "reft", "--format", "gguf", "--to", tmp_path / "gguf", code=2)
    assert "depends on the whole residual stream" in refused["error"]
    result_of("export", "reft", "--format", "safetensors", "--to", tmp_path / "edit.safetensors")
    assert trimtab.load(tmp_path / "edit.safetensors").edit.identity == trimtab.load("reft").edit.identity


def test_placebos_never_see_the_wanted_replies_and_kl_is_chosen_on_fresh_prompts(result, study, own_home):
    run = planted.built(study, own_home, "train_split")
    encoder = Encoder(tiny.tokenizer())
    sad = set(tiny.tokenizer().convert_tokens_to_ids(planted.SAD))
    rows = given_pairs(encoder, run.verified("train_split"), 1, 19, Learning(method="reft"), seed=0)
    assert all(sad & set(real.first.reply) for real, _ in rows)
    assert not any(sad & {*control.first.reply, *control.second.reply} for _, control in rows)
    coins = np.array([list(control.signs.values()) for _, control in rows])
    assert np.linalg.matrix_rank(coins) == 19

    neutral, plan = run.verified("neutral_select"), Plan(None, None, None, Sizes())
    measured = neutral.cases(1, plan_after_training(plan, neutral).sizes.kl_prompts)
    trained_on = neutral_to_train_on(neutral, plan)
    assert len(trained_on) >= len(measured) > 10
    assert {case.group for case in measured}.isdisjoint(case.group for case in trained_on)


def test_a_learned_vector_raises_the_behaviour_and_fits_a_control_vector(tmp_path, weights, own_home):
    steer = QUICK | {"learn": {"method": "vector", "steps": 8}}
    path = planted.write_study(tmp_path, weights, planted.rows(200), name="vector", steer=steer, export=["gguf"])
    run = planted.built(path, own_home, "choice")
    choice, untrained = run.verified("choice"), run.verified("untrained_choice")
    assert runtimes_for(Export(format="gguf"), choice.edit, run.verified("model").source(run.ctx)) == ("llama.cpp",)
    assert 0.3 < choice.direction.unit @ untrained.direction.unit < 0.99
    assert choice.chosen.gain > 0.3
    assert choice.chosen.kl < 0.1


@pytest.mark.parametrize("method", ["vector", "reft"])
def test_a_behaviour_is_removed_with_data_that_has_no_replies(tmp_path, own_home, method):
    prompts = [row["prompt"] for row in planted.rows(240)]
    (tmp_path / "sad.txt").write_text("\n".join(f"{one} w52 w54" for one in prompts[:120]))
    (tmp_path / "plain.txt").write_text("\n".join(f"{one} w2 w4" for one in prompts[120:]))
    data = {"positive_prompts": "sad.txt", "negative_prompts": "plain.txt"}
    steer = QUICK | {"learn": {"method": method, "steps": 3}, "goal": "decrease", "edit": "ablate", "answering": False}
    weights = tiny.save(tmp_path / "m", planted.sad_model())
    path = planted.write_study(tmp_path, weights, name=method, steer=steer, data=data, read="text")
    run = planted.built(path, own_home, "choice")
    assert run.verified("trained_edits").result.training.pairs_were_written
    choice = run.verified("choice")
    assert all(step.projects for step in choice.edit.steps) == (method == "vector")
    assert choice.chosen.gain > 0.1


def test_with_no_start_within_the_budget_nothing_is_trained_and_the_report_says_why(tmp_path, weights, own_home):
    steer = {"layers": [2], "strengths": [2], "learn": "reft"}
    path = planted.write_study(tmp_path, weights, planted.rows(200), name="nothing", steer=steer)
    report = planted.built(path, own_home, "report").verified("report")
    assert report.result.outcome == "nothing_qualifies"
    assert "the least KL was" in report.content["choice"]["reason"]


@pytest.mark.parametrize(
    ("steer", "keys", "reason"),
    [
        ({"learn": "reft"}, {"export": ["hf"]}, "cannot hold a `reft` edit, since what it adds depends"),
        ({"learn": "vector"}, {"export": ["lora"]}, "cannot hold this kind of edit"),
        ({"learn": "reft", "edit": "clamp"}, {}, "cannot go with `edit: clamp`"),
        ({"learn": {"method": "vector", "rank": 2}}, {}, "`rank` is for `method: reft`"),
        ({"learn": "vector"}, {"extract": {"heads": [2]}}, "starts from one vector"),
        ({"learn": "reft"}, {"finetune": {"samples": "pairs.csv", "protect": "steer"}}, "needs one direction"),
        ({}, {"evaluate": {"neighbours": "pairs.csv"}}, "needs `steer.learn`"),
    ],
)
def test_what_cannot_be_learned_or_exported_is_refused_with_the_reason(tmp_path, weights, steer, keys, reason):
    with pytest.raises(BadInput, match=reason):
        load_study(planted.write_study(tmp_path, weights, steer=steer, **keys))


def test_check_refuses_float16(tmp_path, weights, own_home):
    path = planted.write_study(
        tmp_path, weights, steer={"learn": "reft"}, model={"id": str(weights), "dtype": "float16"}
    )
    assert "needs bfloat16 or float32" in result_of("check", path, code=2)["error"]
