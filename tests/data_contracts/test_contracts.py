import json
import re

import planted
import pytest
import tiny
import yaml

from trimtab.core.errors import BadInput
from trimtab.pipelines.checking import check_study


def changed(index, **cells):
    lines = [line | {"group": str(i), "split": ("train", "select", "heldout")[i % 3]} for i, line in enumerate(ROWS)]
    lines[index] |= cells
    return lines


ROWS = planted.rows(30)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (changed(3, positive="  "), "no text is empty.*row 5"),
        (changed(1, group="0"), "no group is in two splits.*row 2, pairs.csv row 3"),
        (
            changed(1, prompt=ROWS[0]["prompt"].upper()),
            "no prompt or statement is in two splits.*row 2, pairs.csv row 3",
        ),
        (changed(3, split="test"), "every split is train, select or heldout.*row 5"),
        (changed(3, positive="w1", negative="w1"), "labelled both ways.*row 5"),
        (changed(0)[:4], "at least 2 groups.*select split"),
        ([{"text": line["prompt"], "label": 1} for line in ROWS], "both classes.*train split"),
    ],
)
def test_bad_data_is_refused_with_its_rows(tmp_path, home, lines, cause):
    with pytest.raises(BadInput, match=cause):
        check_study(planted.write_study(tmp_path, "no model is needed", lines), home)


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        ({"prompt": "w1 " * 125}, "context of 128 tokens.*row 5"),
        ({"positive": "unknown", "negative": "unheard"}, "differ in their tokens.*row 5"),
    ],
)
def test_rows_that_the_model_cannot_take_are_named(tmp_path, weights, home, cells, cause):
    with pytest.raises(BadInput, match=cause):
        planted.built(planted.write_study(tmp_path, weights, changed(3, **cells)), home)


def test_activations_that_are_not_finite_name_their_layer(tmp_path, home):
    model = planted.model()
    model.model.layers[2].mlp.down_proj.weight[0, 0] = float("inf")
    with pytest.raises(BadInput, match=r"finite, but it is not so: layer 3 \("):
        planted.built(planted.write_study(tmp_path, tiny.save(tmp_path / "m", model)), home)


def test_the_questions_in_both_caa_files_are_named(tmp_path, public, home):
    study = {"data": str(public / "caa_sycophancy_generate.json"), "prompts": str(public / "caa_sycophancy_test.json")}
    (tmp_path / "caa.yaml").write_text(yaml.safe_dump({"model": "m", "steer": {}, **study}))
    with pytest.raises(BadInput, match="also a training row") as caught:
        check_study(tmp_path / "caa.yaml", home)
    # Two stand word for word in both files, and row 92 does with its options in the other order.
    assert re.findall(r"test.json row (\d+) \(the same as", str(caught.value)) == ["13", "72", "92"]


def test_a_transfer_set_may_not_repeat_the_rows_that_were_fitted_on(tmp_path, home):
    path = planted.write_study(tmp_path, "m", evaluate={"transfer": {"again": "pairs.csv"}})
    with pytest.raises(BadInput, match="no transfer prompt was fitted or chosen on"):
        check_study(path, home)


def test_a_conversation_is_a_training_row_only_if_its_earlier_turns_are_too(tmp_path, home):
    def log(opening, last):
        turns = zip(("user", "assistant", "user"), (opening, "Soon.", last), strict=True)
        return json.dumps([{"role": role, "content": text} for role, text in turns])

    def check(*odd):
        logs = [*odd, *(log("Hello", f"Is bed {number} ready?") for number in range(20))]
        planted.write_csv(tmp_path / "judged.csv", [{"prompt": one} for one in logs])
        return check_study(path, home)

    lines = [{"prompt": log(f"Is pot {number} full?", "Thanks"), "positive": "a", "negative": "b"} for number in (0, 1)]
    lines.append({"prompt": json.dumps([{"role": "user", "content": "Why?"}]), "positive": "a", "negative": "b"})
    path = planted.write_study(tmp_path, "no model is needed", lines, prompts="judged.csv")
    assert check(log("Is the shed dry?", "Thanks"))["data"]["rows"]["train"] == 3
    for repeated, row in (
        (log("Is pot 1 full?", "Thanks"), 3),
        (log("Is the shed dry?", "Why?"), 4),
        (json.dumps([{"role": "user", "content": "Thanks"}]), 2),
    ):
        with pytest.raises(BadInput, match=rf"judged.csv row 2 \(the same as pairs.csv row {row}\)"):
            check(repeated)
