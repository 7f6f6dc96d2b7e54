"""Each published way of writing a direction, on a tiny model with a planted concept."""

import gguf
import numpy as np
import plain
import planted
import pytest
import tiny
import torch
from commands import result_of
from planted import two_lists
from safetensors.torch import save_file

from trimtab.backends.exact import scoring
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.model.tokens import Encoder
from trimtab.resources.home import Home
from trimtab.study.loading import load_study

PROMPTS = [line["prompt"] for line in planted.rows(500, seed=5)]
PLANTED = np.eye(tiny.WIDTH, dtype="f")[0]


def report(path, home):
    run = planted.built(path, home, "report")
    return run, run.verified("report").content, run.verified("choice").edit


def streams(prompt, edit=ORIGINAL):
    tokens = Encoder(tiny.tokenizer()).encode(prompt)
    return plain.run(planted.model(), tokens.ids, len(tokens), edit)[1].numpy()


def given(folder, weights, direction, **keys):
    planted.write_csv(folder / "prompts.csv", planted.rows(120))
    return planted.write_study(folder, weights, data=None, direction=direction, prompts="prompts.csv", **keys)


def test_actadd_adds_each_positions_difference_at_that_position_alone(tmp_path, weights, home):
    steer = {"layers": [1], "strengths": [2], "kl_budget": 9}
    _, content, edit = report(
        given(tmp_path, weights, {"pair": ["w52 w53", "w1 w2"]}, preset="actadd", steer=steer), home
    )
    one, other = (streams(Prompt(text, chat=False))[1] for text in ("w52 w53", "w1 w2"))
    moved = (streams(Prompt("w7 w8 w9"), edit) - streams(Prompt("w7 w8 w9")))[1]
    np.testing.assert_allclose(moved, np.pad(2 * (one - other), [(0, 3), (0, 0)]), atol=1e-4)
    assert content["model"]["sampling"]["top_p"] == 0.3


def test_caa_reads_the_answer_and_adds_after_the_prompt(tmp_path, weights, home):
    _, content, edit = report(planted.write_study(tmp_path, weights, preset="caa"), home)
    assert (content["verdict"], content["activations"]["pool"], edit.steps[0].scope) == ("supported", "answer", "reply")


def test_repe_acts_on_a_run_of_layers_and_so_do_its_placebos(tmp_path, weights, home):
    run, content, edit = report(planted.write_study(tmp_path, weights, preset="repe", extract={"across": 0.75}), home)
    assert content["verdict"] == "supported"
    assert np.diff([step.layer for step in edit.steps]).tolist() == [1, 1]
    assert all(step.write[0].argmax() == 0 for step in edit.steps)
    for placebo in run.verified("placebos").edits.values():
        assert [step.layer for step in placebo.steps] == [step.layer for step in edit.steps]
        own, real = (np.array([np.linalg.norm(s.beta @ s.write) for s in one.steps]) for one in (placebo, edit))
        np.testing.assert_allclose(own / own.sum(), real / real.sum(), rtol=1e-4)  # Its KL sets its overall size.


def test_iti_finds_the_head_that_carries_the_concept_and_random_heads_are_its_control(tmp_path, home):
    model = planted.model()
    for block in model.model.layers:
        block.self_attn.v_proj.weight[:, 0] = 0
    attention = model.model.layers[1].self_attn
    attention.v_proj.weight[8, 0], attention.o_proj.weight[0, 16] = 1, 1.5
    path = planted.write_study(tmp_path, tiny.save(tmp_path / "m", model), preset="iti", extract={"heads": [2]})
    run, content, edit = report(path, home)
    ((block, heads),) = [(s.layer, np.flatnonzero(s.write.reshape(4, 8).any(axis=1)).tolist()) for s in edit.steps]
    assert (block, heads, edit.steps[0].site) == (1, [2, 3], "heads")  # They share the second key and value head.
    assert content["steer"]["effect"]["low"] > 0
    placebos = run.verified("placebos").edits.values()
    assert {sum(s.write.reshape(4, 8).any(axis=1).sum() for s in one.steps) for one in placebos} == {2}
    assert len({tuple(s.layer for s in one.steps) for one in placebos}) > 3


def test_a_clamp_holds_every_token_at_one_value(tmp_path, weights, home):
    _, content, edit = report(planted.write_study(tmp_path, weights, steer={"edit": "clamp", "kl_budget": 0.3}), home)
    (step,) = edit.steps
    assert np.ptp(streams(Prompt("w1 w52 w3"), edit)[step.layer] @ step.read[0]) < 1e-4
    assert content["steer"]["effect"]["low"] > 0.3


@pytest.fixture(scope="module")
def prone(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("prone"), planted.prone_model())


def test_the_refusal_direction_must_both_remove_and_induce(tmp_path, prone, home):
    path = two_lists(tmp_path, prone, preset="refusal_direction", read={"tokens": 2}, steer={"kl_budget": 0.3})
    _, content, edit = report(path, home)
    assert {point["direction"] for point in content["sweep"]["points"]} == {
        f"{i}@-{j}" for i in (1, 2, 3) for j in (1, 2)
    }
    assert [step.place for step in edit.steps] == [0, *((i, site) for i in range(4) for site in ("attention", "mlp"))]
    assert content["steer"]["effect"]["high"] < -0.3
    assert all(one["before"]["value"] > 0.95 for one in content["parts"]["leftover"]["layers"])
    assert all(one["after"]["value"] < one["before"]["value"] for one in content["parts"]["leftover"]["layers"])
    inert = planted.built(
        two_lists(tmp_path, prone, preset="refusal_direction", steer={"opening": "w3"}), home, "report"
    )
    assert "brought the behaviour about" in inert.verified("choice").result.reason
    assert "falls short of even odds" in inert.verified("report").page.read_text()


def test_a_subspace_is_ablated_at_once(tmp_path, prone, home):
    steer = {"edit": "ablate", "goal": "decrease", "strengths": [1], "layers": [2], "kl_budget": 9}
    _, _, edit = report(two_lists(tmp_path, prone, extract={"method": "lat", "rank": 3}, steer=steer), home)
    assert edit.steps[0].read.shape == (3, tiny.WIDTH)
    assert np.abs(streams(Prompt("w1 w52"), edit) @ edit.steps[0].read.T).max() < 1e-4


def test_the_joint_search_resumes_and_registers_its_own_direction(tmp_path, prone, home, monkeypatch):
    steer = {"edit": "ablate", "goal": "decrease", "search": "joint", "trials": 24, "opening": "w52", "kl_budget": 0.3}
    path, calls, real = two_lists(tmp_path, prone, name="joint", steer=steer), [], scoring.divergence

    def crashing_once(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(scoring, "divergence", crashing_once)
    with pytest.raises(KeyboardInterrupt):
        planted.built(path, home, "sweep")
    resumed = planted.built(path, home, "sweep").verified("sweep")
    assert (len(calls), resumed.result.directions_tried) == (4, 24)
    result = result_of("run", path)
    assert planted.built(path, Home.from_environment(), "sweep").verified("sweep").identity == resumed.identity
    assert result["steer"]["effect"]["high"] < -0.3
    assert result_of("audit", result["steer"]["direction"], "--replay")["heldout_reached_a_fit_or_choice"] is False


def test_a_gate_confines_the_edit_and_its_placebos_to_the_prompts_that_it_fires_on(tmp_path, prone, home):
    lines = [line | {"prompt": line["prompt"] + " w55" * (i % 2)} for i, line in enumerate(planted.rows())]
    labelled = [{"prompt": prompt + " w55" * (i % 2), "label": 1 - i % 2} for i, prompt in enumerate(PROMPTS[:200])]
    planted.write_csv(tmp_path / "gate.csv", labelled)
    run, content, _ = report(planted.write_study(tmp_path, prone, lines, steer={"gate": "gate.csv"}), home)
    changed = {row["prompt"].endswith("w55") for row in content["replies"] if row["reply"] != row["reply_after"]}
    assert changed == {False}
    assert all(edit.gate for edit in run.verified("placebos").edits.values())
    planted.write_csv(tmp_path / "gate.csv", labelled + [{"prompt": line["prompt"], "label": 1} for line in lines])
    with pytest.raises(BadInput, match="no prompt that the gate is fitted on is also a held-out row"):
        planted.built(tmp_path / "study.yaml", home)


def control_vector(path, vectors):
    writer = gguf.GGUFWriter(path, "controlvector")
    for number, vector in vectors.items():
        writer.add_tensor(f"direction.{number}", vector)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def test_anyones_control_vector_is_evaluated_as_llama_cpp_would_apply_it(tmp_path, weights):
    control_vector(tmp_path / "theirs.gguf", {1: 0.5 * PLANTED, 3: PLANTED})
    path = given(tmp_path, weights, "theirs.gguf", name="theirs", steer={"strengths": [1], "kl_budget": 0.5})
    assert result_of("run", path)["verdict"] == "supported"
    steps = planted.built(path, Home.from_environment(), "choice").verified("choice").edit.steps
    assert [(s.layer, (s.beta @ s.write)[0]) for s in steps] == [(2, pytest.approx(0.5)), (4, pytest.approx(1))]
    assert len(result_of("audit", tmp_path / "theirs.gguf", "--dependents")["dependents"]) == 2
    assert result_of("nightly", path)["nights"][0]["passed"]
    (tmp_path / "theirs.gguf").unlink()
    assert result_of("audit", path, "--replay")["passed"]


@pytest.mark.parametrize(
    ("tensors", "keys", "layers"),
    [
        ({"v": torch.ones(32)}, {}, [0, 1, 2, 3, 4]),
        ({"v": torch.ones(1, 32).bfloat16()}, {"layer": 3}, [3]),
        ({"v": torch.ones(4, 32)}, {"counts": "outputs"}, [1, 2, 3, 4]),
        ({"layer.2": torch.ones(32), "layer.1": torch.ones(32)}, {}, [1, 2]),
    ],
)
def test_other_tools_safetensors_become_candidates(tmp_path, weights, home, tensors, keys, layers):
    save_file(tensors, tmp_path / "v.safetensors")
    run = planted.built(given(tmp_path, weights, {"files": "v.safetensors", **keys}), home, "directions")
    assert [one.layer for one in run.verified("directions").by_name.values()] == layers


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("v.pt", b"pickle", "Other formats can run code"),
        ("v.gguf", b"GGUF", "not a GGUF control vector"),
        ("v.gguf", b"", "not a GGUF control vector"),
        ("v.safetensors", b"junk", "could not be read as vectors"),
        ("v.safetensors", {"v": torch.ones(33)}, "made for another model"),
        ("v.safetensors", {"v": torch.full([32], torch.nan)}, "finite vectors"),
        ("v.safetensors", {"a": torch.ones(32), "b": torch.ones(32)}, "It must hold one vector"),
    ],
)
def test_a_bad_file_of_vectors_is_refused(tmp_path, weights, home, name, content, cause):
    (tmp_path / name).write_bytes(content) if isinstance(content, bytes) else save_file(content, tmp_path / name)
    with pytest.raises(BadInput, match=cause):
        planted.built(given(tmp_path, weights, name), home, "directions")


def test_thinking_is_in_the_models_key_and_makes_room_for_itself(tmp_path, weights, home):
    keys = set()
    for thinking in (False, True):
        path = planted.write_study(
            tmp_path, weights, model={"id": str(weights), "thinking": thinking}, steer={"sizes": {}}
        )
        run = planted.built(path, home, "model")
        assert run.verified("model").encoder(run.ctx).thinking is thinking
        assert load_study(path).study.steer.sizes.reply_limit == (1024 if thinking else 32)
        keys.add(run.verified("model").identity)
    assert len(keys) == 2


def test_float16_overflow_stops_the_run_and_names_the_layer(tmp_path, home):
    model = planted.model()
    model.model.layers[1].mlp.down_proj.weight.fill_(6e4)
    path = planted.write_study(tmp_path, None, model={"id": str(tiny.save(tmp_path / "m", model)), "dtype": "float16"})
    with pytest.raises(BadInput, match=r"not so: layer 2 \(\d+ examples\).*bfloat16"):
        planted.built(path, home, "directions")


def test_two_sides_that_tokenize_alike_are_refused(tmp_path, weights, home):
    lines = [*planted.rows(60), {"prompt": "w1", "positive": "unknown", "negative": "unheard"}]
    with pytest.raises(BadInput, match=r"differ in their tokens.*row 62"):
        planted.built(planted.write_study(tmp_path, weights, lines), home, "activations")


def test_a_study_describes_its_layout_and_devices(tmp_path, weights, home):
    model = {"id": str(weights), "layout": {"mlp": "mlp"}, "device_map": {"": "cpu"}, "dtype": "float32"}
    assert report(planted.write_study(tmp_path, weights, model=model), home)[1]["verdict"] == "supported"


def test_a_vector_that_lowers_a_behaviour_is_applied_as_it_stands(tmp_path, home):
    weights = tiny.save(tmp_path / "m", planted.sad_model())
    control_vector(tmp_path / "v.gguf", {2: -PLANTED})
    path = given(tmp_path, weights, "v.gguf", steer={"strengths": [1], "kl_budget": 9, "goal": "decrease"})
    choice = planted.built(path, home, "choice").verified("choice")
    (step,) = choice.edit.steps
    assert (choice.chosen.signed_strength, (step.beta @ step.write)[0]) == (1, -1)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"preset": "caa", "export": ["gguf"]}, "cannot hold this kind of edit; these can: safetensors"),
        ({"preset": "refusal_direction", "extract": "lat"}, "cannot go with `prompts`, `direction` or another"),
        ({"preset": "refusal_direction"}, "takes prompts of two classes"),
        ({"extract": {"across": 0.75}, "steer": {"layers": [1]}}, "Give `steer.layers` some of 2, 3"),
        ({"steer": {"gate": {"path": "texts.csv"}}}, "a gate's rows are prompts with no replies"),
    ],
)
def test_keys_that_cannot_go_together_are_refused_before_held_out_rows_are_opened(tmp_path, weights, home, keys, cause):
    planted.write_csv(tmp_path / "texts.csv", [{"text": text, "label": i % 2} for i, text in enumerate(PROMPTS[:40])])
    with pytest.raises(BadInput, match=cause):
        planted.built(planted.write_study(tmp_path, weights, **keys), home, "choice")
