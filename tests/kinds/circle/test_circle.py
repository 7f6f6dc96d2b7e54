"""Circle studies on a tiny model in which seven words lie on a circle."""

import random
from pathlib import Path

import plain as by_transformers
import planted
import probed
import pytest
import reports
import tiny
import torch
import transformers
from commands import result_of
from served import asking, serving

import trimtab
from trimtab.core.edit import ORIGINAL
from trimtab.core.errors import BadInput
from trimtab.core.example import Prompt
from trimtab.model.tokens import Encoder
from trimtab.study.loading import load_study

DAYS = ["w43", "w40", "w45", "w41", "w46", "w42", "w44"]
UNORDERED = [f"w{index}" for index in range(47, 54)]
QUESTION = "w55"
TURN = {"question": QUESTION, "offset": 1, "neutral": "neutral.csv"}


def calendar(reads_the_circle=True):
    """Coordinates 0 and 1 hold the circle. Block 2 copies them to 2 and 3, from which the next day is predicted.

    Without `reads_the_circle`, block 2 copies a faint second circle in coordinates 4 and 5 instead.
    """
    made = planted.model()
    embedding, head = made.get_input_embeddings().weight, made.get_output_embeddings().weight
    ids = tiny.tokenizer().convert_tokens_to_ids(DAYS)
    angles = 2 * torch.pi * torch.arange(7) / 7
    circle = torch.stack([angles.cos(), angles.sin()], dim=1)
    embedding[:, :6] = head[:, :6] = head[ids] = 0
    embedding[ids] *= 0.2
    embedding[ids, :2], embedding[ids, 4:6] = 3 * circle, 0.3 * circle[torch.arange(7) * 2 % 7]
    head[ids, 2:4] = circle.roll(1, 0) if reads_the_circle else circle[torch.arange(7) * 2 % 7].roll(1, 0)
    for block in made.model.layers:
        block.self_attn.o_proj.weight[:6] = block.mlp.down_proj.weight[:6] = 0
    attention = made.model.layers[2].self_attn
    source = 0 if reads_the_circle else 4
    attention.q_proj.weight[:] = 0
    attention.v_proj.weight[:2] = torch.eye(tiny.WIDTH)[source : source + 2]
    attention.o_proj.weight[2:4, :2] = torch.eye(2)
    return made


def write(folder, model, name="days", words=DAYS, sentences=60, data=None, **circle):
    draw = random.Random(0)
    lines = []
    for group in range(sentences):
        before, after = (" ".join(draw.choices(probed.OTHER, k=count)) for count in (3, 1))
        split = ("train", "train", "select", "heldout")[group % 4]
        lines += [{"text": f"{before} {word} {after}", "day": word, "group": group, "split": split} for word in words]
    folder.mkdir(exist_ok=True)
    planted.write_csv(
        folder / "neutral.csv", [{"prompt": " ".join(draw.choices(probed.OTHER, k=6))} for _ in range(40)]
    )
    data = data or {"path": "rows.csv", "span": "day", "label": "day"}
    circle = {"order": words, "layers": [1, 2], **circle}
    return probed.write(folder, model, lines, name, probe=None, data=data, circle=circle)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("calendar"), calendar())


@pytest.fixture(scope="module")
def study(tmp_path_factory, model):
    turn = TURN | {"steps": 2, "kl_budget": 1}
    path = write(tmp_path_factory.mktemp("days"), model, unordered={"others": UNORDERED}, turn=turn)
    return path, result_of("run", path)


def states(verdict):
    return {criterion.name: criterion.state for criterion in verdict.criteria}


def test_the_planted_circle_is_found_in_its_order_and_none_for_unordered_words(study):
    _, result = study
    circle = result["circle"]
    assert (result["verdict"], circle["found"], circle["rank"], circle["orders"]) == ("supported", DAYS, 1, 360)
    assert not circle["unordered"]["others"]["ordered"]
    assert (trimtab.load_direction(circle["direction"]).vector[:, :2] ** 2).sum() > 1.6  # Of 2, for two unit rows.
    page = Path(result["report"]).read_text()
    assert "Do the labels lie on a circle?" in page
    assert "already in the embeddings" in page


def test_the_exported_turn_moves_the_answers_of_a_plain_transformers_model(study, model, tmp_path):
    path, result = study
    assert result["circle"]["turn"]["followed"]["value"] > 0.9
    exported = result_of("export", path, "--format", "safetensors", "--to", tmp_path / "turn.safetensors")
    assert exported["moved"] > 100 * exported["gap"]
    refusal = result_of("export", path, "--format", "gguf", "--to", tmp_path / "turn.gguf", code=2)
    assert "These can: safetensors" in refusal["error"]

    plain, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(model), tiny.tokenizer()
    prompts = tokenizer([f"w1 w2 w3 {day} w4 {QUESTION}" for day in DAYS], return_tensors="pt").input_ids
    day_ids = tokenizer.convert_tokens_to_ids(DAYS)
    assert plain(prompts).logits[:, -1, day_ids].argmax(1).tolist() == [1, 2, 3, 4, 5, 6, 0]
    for target in (exported["path"], result["circle"]["direction"]):
        with trimtab.load(target).apply(plain):
            assert plain(prompts).logits[:, -1, day_ids].argmax(1).tolist() == [3, 4, 5, 6, 0, 1, 2]


def test_the_served_turn_writes_what_transformers_writes_under_it(study):
    encoder, question = Encoder(tiny.tokenizer()), f"w1 w2 w3 {DAYS[1]} w4 {QUESTION}"
    turned, original = (
        encoder.decode(by_transformers.greedy(calendar(), encoder.encode(Prompt(question)), edit, 6))
        for edit in (trimtab.load(study[0]).edit, ORIGINAL)
    )
    with serving(str(study[0])) as server:
        assert server.whole(asking(question), max_tokens=6)[0] == turned != original


def test_it_is_audited_and_watched(study):
    path, _ = study
    assert result_of("audit", path)["heldout_reached_a_fit_or_choice"] is False
    result_of("promote", path, "--why", "good")
    assert result_of("nightly", path)["nights"][0]["summary"] == "No input changed. The plane holds."


def test_a_wrong_order_gets_the_same_plane_fails_and_counts_as_another_try(study, model, shared_home, tmp_path):
    path = write(tmp_path, model, "sorted", order=sorted(DAYS))
    run = planted.built(path, shared_home, "report")
    verdict = run.verified("circle_verdict").result
    assert (verdict.outcome, states(verdict)["Order"]) == ("not_supported", "failed")
    assert verdict.headline.best_fit == pytest.approx(study[1]["circle"]["fit"]["value"])
    assert run.verified("report").content["tries"] == {"order": 2, "plane": 1}


def test_words_that_lie_on_the_circle_themselves_are_not_beaten_as_a_control(model, shared_home, tmp_path):
    path = write(tmp_path, model, "rolled", unordered={"rolled": DAYS[1:] + DAYS[:1]})
    verdict = probed.built(path, shared_home, "circle_verdict").result
    assert (states(verdict)["Order"], verdict.headline.unordered["rolled"].ordered) == ("passed", True)
    assert states(verdict)["Unordered words"] != "passed"


def test_a_circle_that_the_model_does_not_read_fails_the_turn(tmp_path, shared_home):
    unread = tiny.save(tmp_path / "model", calendar(reads_the_circle=False))
    path = write(tmp_path, unread, "unread", turn=TURN)
    found = states(probed.built(path, shared_home, "circle_verdict").result)
    assert [found[name] for name in ("Order", "Question", "Turn")] == ["passed", "passed", "failed"]


def test_labels_that_only_go_with_the_length_of_their_texts_are_not_supported(tmp_path, shared_home):
    made = tiny.model(config=tiny.CONFIGS["gpt2"]())
    positions = made.transformer.wpe.weight
    positions[:, 0] = 10 * torch.arange(len(positions))
    draw = random.Random(0)
    lines = [
        {"text": " ".join(draw.choices(probed.OTHER, k=4 + 3 * rating + draw.randrange(3))), "label": rating}
        for rating in [*range(6)] * 60
    ]
    circle = {"order": [*range(6)], "cyclic": False, "layers": [1]}
    path = probed.write(tmp_path, tiny.save(tmp_path / "model", made), lines, "lengths", probe=None, circle=circle)
    verdict = probed.built(path, shared_home, "circle_verdict").result
    assert states(verdict) == {"Order": "passed", "Fit": "passed", "Text length": "failed"}


def test_a_section_that_needs_two_classes_cannot_share_the_study(tmp_path, model):
    path = write(tmp_path, model, sentences=1, turn=TURN)
    path.write_text(path.read_text() + "steer: {behaviour: {phrases: [w52]}}\n")
    assert "Give each a study of its own" in result_of("check", path, code=2)["error"]


@pytest.mark.parametrize(
    ("circle", "message"),
    [
        ({"order": DAYS[:5]}, "too few orders"),
        ({"order": [*DAYS, DAYS[0]]}, "holds 'w43' twice"),
        ({"unordered": {"few": UNORDERED[:6]}}, "one for each label"),
        ({"cyclic": False, "turn": TURN}, "only a circle can be turned"),
        ({"turn": TURN | {"steps": -7}}, "changes nothing"),
    ],
)
def test_settings_that_cannot_be_tested_are_refused(tmp_path, model, circle, message):
    with pytest.raises(BadInput, match=message):
        load_study(write(tmp_path, model, sentences=1, **circle))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"order": DAYS[:6]}, "'w44', which `circle.order` lacks"),
        ({"order": [*DAYS, "w1"]}, "no example of 'w1'"),
        ({"turn": TURN, "data": {"path": "rows.csv", "label": "day"}}, "under `data.span`"),
    ],
)
def test_data_that_does_not_suit_the_section_is_refused_by_check(tmp_path, model, keys, message):
    assert message in result_of("check", write(tmp_path, model, **keys), code=2)["error"]


def test_the_first_page_tells_the_result_in_plain_words(study, browser):
    answers = reports.first_page(browser, study[1]["report"])
    assert "ranks 1 of the 360" in answers["worked"]
