"""Whole studies of a planted neuron and a planted feature, with a scripted agent on loopback."""

import json
import socket
from pathlib import Path

import numpy as np
import planted
import pytest
import reports
import tiny
import torch
import yaml
from commands import result_of, trimtab
from safetensors.numpy import save_file
from scripted_agent import MEANING, agent, calling, claiming, results_in, strong_words, words_meant
from servers import completion, mock

from trimtab.core.errors import BadInput, Problem
from trimtab.evaluate.nights import worse_figures
from trimtab.kinds.agent.experiments import Experiments
from trimtab.kinds.agent.tools import BadCall, Generate, NextTokens, Read, TopTexts
from trimtab.resources.home import Home

BLOCK, NEURON = 1, 7
WRONG = ["w10", "w11", "w12", "w13"]
MARKUP = "<script>document.title = 'run'</script>"
TEXTS = [
    " ".join(np.random.default_rng(seed).choice([*planted.PLAIN, *planted.SAD], 3 + seed % 7)) for seed in range(300)
]


@pytest.fixture(scope="module")
def model():
    """One neuron, and no other, reads the coordinate that only the sad words write."""
    made = planted.model()
    for name, weight in made.named_parameters():
        if "o_proj" in name or "down_proj" in name:
            weight[0] = 0
    mlp = made.model.layers[BLOCK].mlp
    for projection in (mlp.gate_proj, mlp.up_proj):
        projection.weight[:, 0] = 0
        projection.weight[NEURON] = 0.25 * torch.eye(tiny.WIDTH)[0]
    return made


class Studies:
    """Writes studies of one model and one file of texts, whose agent is a script that a test can change."""

    def __init__(self, folder, url, requests, script):
        self.folder, self.url, self.requests, self.script = folder, url, requests, script
        self.home = Home.from_environment()

    def write(self, name, respond=None, **keys):
        """The agent is named after the study, since its answers are cached by name."""
        self.script[:] = [respond]
        self.requests.clear()
        endpoint = {"url": self.url, "model": name, "retries": 0}
        section = {"endpoint": endpoint, "block": BLOCK, "neurons": [NEURON], **keys}
        study = {"model": {"id": "model", "dtype": "float32"}, "prompts": "texts.txt", "agent": section}
        (path := self.folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
        return path

    def built(self, path, asset="agent_verdict"):
        return planted.built(path, self.home, asset).verified(asset).result


@pytest.fixture(scope="module")
def studies(tmp_path_factory, model):
    folder, script = tmp_path_factory.mktemp("agent"), []
    tiny.save(folder / "model", model)
    (folder / "texts.txt").write_text("\n".join(TEXTS))
    with mock(lambda body: script[0](body)) as (url, requests):
        yield Studies(folder, url, requests, script)


def about_the_planted_unit(claim):
    """An agent that makes this claim about the planted unit, which it knows by its words, and gives up on the rest."""
    return agent(lambda words: claim if words == planted.SAD else calling(("give_up", {})))


@pytest.fixture(scope="module")
def honest(studies):
    """The whole pipeline, with an agent that makes the best claim that it can about every unit."""
    path = studies.write("honest", agent(experiments=[("read", {"texts": [MARKUP, "w1 w52"]})]))
    result = result_of("run", path)
    parts = json.loads(Path(result["report"]).with_suffix(".json").read_text())["parts"]
    return path, result, parts, [request["body"] for request in studies.requests]


def test_the_true_claim_about_a_planted_neuron_is_accepted(honest):
    _, result, parts, _ = honest
    (scored,) = result["agent"]["claims"]
    print(scored, result["agent"]["random_explained"])
    assert (result["verdict"], scored["status"], scored["claim"]["words"]) == ("supported", "accepted", planted.SAD)
    assert scored["score"]["low"] > 0.8
    assert (scored["p"], result["tries"]) == (0.05, {"claim list": 1})
    assert sum(bool(one["score"]) for one in parts["agent_verdict"]["random"]) == 19


@pytest.mark.parametrize(
    ("name", "claim", "cause"),
    [
        ("wrong_words", claiming(WRONG), "Its score is below"),
        ("wrong_side", claiming(planted.SAD, side="low"), "Its score is below"),
        ("wrong_sentence", claiming(planted.SAD, meant=WRONG), "near misses"),
    ],
)
def test_a_false_claim_about_a_planted_neuron_is_rejected(studies, name, claim, cause):
    verdict = studies.built(studies.write(name, about_the_planted_unit(claim)))
    (scored,) = verdict.headline.claims
    print(scored)
    assert (verdict.outcome, scored.status) == ("not_supported", "rejected")
    assert cause in scored.reason


def test_a_claim_that_random_directions_match_is_rejected(studies):
    narrow = agent(lambda words: claiming(words[:1] if words == planted.SAD else words))
    verdict = studies.built(studies.write("narrow", narrow, triples=0, smallest_score=0.1))
    (scored,) = verdict.headline.claims
    assert (verdict.outcome, scored.status, scored.score.low > 0.1) == ("not_supported", "rejected", True)
    assert "random directions were explained as well" in scored.reason


def test_the_agent_sees_no_held_out_text_and_cannot_tell_a_unit_by_its_name(honest, studies):
    path, _, parts, bodies = honest
    run = planted.built(path, studies.home, "heldout_split")
    held_out = {case.prompt.text for case in run.verified("heldout_split").cases(1)}
    sent = "".join(json.dumps(body["messages"]) for body in bodies)
    unmarked = "".join(piece.partition("]")[2] or piece for piece in sent.split("["))
    shown = {text for text in TEXTS if f'"{text}\\"' in unmarked}
    assert len(shown) > 50
    assert not shown & held_out
    assert not any(name in sent for name in parts["agent_claims"]["examinations"])
    assert len({json.dumps(body["messages"][:2]) for body in bodies if "tools" in body}) == 1


def test_the_transcript_is_stored_and_shown_as_text(honest, browser):
    report = Path(honest[1]["report"])
    stored = report.with_name("transcripts.txt").read_text()
    assert all(part in stored for part in ("== neuron 1.7: claimed ==", "== random 19", MARKUP, "w52["))
    page = browser.new_page()
    page.goto(report.as_uri())
    transcript = page.locator(".transcript").first.text_content()
    assert MARKUP in transcript and "<b>Let me look.</b>" in transcript
    assert (page.locator(".transcript").count(), page.locator(".transcript b, .transcript script").count()) == (20, 0)


def test_audits_and_nights_work_without_asking_the_agent_again(honest, studies):
    studies.requests.clear()
    assert result_of("audit", honest[0], "--replay")["passed"]
    assert "The claim list holds" in trimtab("nightly", honest[0]).output
    assert not studies.requests


def test_a_night_would_notice_a_claim_that_no_longer_holds(honest, studies):
    accepted = studies.built(honest[0])
    rejected = studies.built(studies.write("wrong_words", about_the_planted_unit(claiming(WRONG))))
    ((_, sentence),) = worse_figures(accepted, rejected)
    assert sentence.startswith("The score of the claim about neuron 1.7 went from")


def test_the_tools_give_what_plain_transformers_gives(honest, studies, model):
    run = planted.built(honest[0], studies.home, "agent_units")
    units = run.verified("agent_units")
    experiments = Experiments(run.ctx, run.verified("model"), units, TEXTS[:9])
    ids = torch.tensor([tiny.tokenizer().encode("w1 w52 w2")])
    mlp, seen = model.model.layers[BLOCK].mlp, []
    with mlp.down_proj.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 1:, NEURON])):
        before = model(ids).logits[0, -1].softmax(-1)
    write = mlp.down_proj.weight[:, NEURON]
    with mlp.register_forward_hook(lambda _, __, output: output + units.result.norm * write / write.norm()):
        after = model(ids).logits[0, -1].softmax(-1)
        pushed = model.generate(torch.tensor([tiny.tokenizer().encode("<user> w1 <assistant>")]), max_new_tokens=4)

    value = (seen[0][1] - units.weights.centre[0]) * units.weights.scale[0]
    assert f'"w1 w52[{value:.0f}] w2"' in experiments.run(0, Read(texts=["w1 w52 w2"]))
    best = (after - before).argmax()
    gained = f'Gained most: "{tiny.tokenizer().decode(best)}" {before[best]:.1%} to {after[best]:.1%}'
    assert experiments.run(0, NextTokens(text="w1 w52 w2", strength=1)).startswith(gained)
    written = experiments.run(0, Generate(prompt="w1", strength=1))
    assert written.startswith(f'Pushed up: "{tiny.tokenizer().decode(pushed[0, -4:])}')
    assert experiments.run(0, Read(texts=["\ufdd0"])) == "This text has no tokens."
    for too_much in (Read(texts=["a " * 200]), Generate(prompt="a " * 110), TopTexts(skip=9)):
        with pytest.raises(BadCall):
            experiments.run(0, too_much)


def test_an_endpoint_that_dies_stops_the_run_and_is_asked_only_for_what_is_missing(studies):
    script, answered = agent(), []

    def dying(body):
        if len(answered) >= 8:
            return 503, {}, {}
        answered.append(body)
        return script(body)

    with pytest.raises(Problem, match=r"The agent at .* failed .* so far are kept"):
        studies.built(studies.write("dying", dying), "agent_claims")
    claims = studies.built(studies.write("dying", script), "agent_claims")
    asked_again = [request["body"] for request in studies.requests]
    assert len(answered) + len(asked_again) == 1 + 20
    assert not any(body in answered for body in asked_again)
    assert claims.examinations["neuron 1.7"].claim.words == tuple(planted.SAD)


def test_an_endpoint_that_is_not_there_exits_1_with_one_sentence(studies):
    with socket.socket() as silent:  # It holds the port, and refuses every connection.
        silent.bind(("127.0.0.1", 0))
        endpoint = {"url": f"http://127.0.0.1:{silent.getsockname()[1]}", "model": "gone", "retries": 0}
        done = trimtab("run", studies.write("gone", endpoint=endpoint))
    assert (done.exit_code, "The agent at" in done.output, "Traceback" in done.output) == (1, True, False)


def test_an_agent_that_only_loops_gets_a_verdict_that_says_so(studies):
    verdict = studies.built(studies.write("looping", lambda _: calling(("top_texts", {}))))
    assert (verdict.outcome, verdict.headline.claims[0].status) == ("not_supported", "no_claim")
    assert "repeated calls, or none, for 20 of 20 units" in verdict.remarks[0]


def test_a_judge_decides_by_the_sentence_and_texts_that_the_agent_wrote_are_left_out(studies):
    def respond(body):
        if body["model"] == "judged":
            is_planted = {"w52"} <= set(strong_words(results_in(body))) <= set(planted.SAD)
            claim = ("claim", {"meaning": MEANING + " ".join(planted.SAD)}) if is_planted else ("give_up", {})
            return calling(claim) if results_in(body) else calling(("read", {"texts": ["w52", *TEXTS[:7]]}))
        question = body["messages"][0]["content"]
        return completion("Yes" if set(words_meant(question)) & set(question.split("<text>")[1].split()) else "No")

    judge = {"endpoint": {"url": studies.url, "model": "judge"}}
    verdict = studies.built(studies.write("judged", respond, judge=judge, triples=0, texts=60))
    assert (verdict.outcome, verdict.judge) == ("supported", "judge")
    assert verdict.texts < 60
    assert f"wrote {60 - verdict.texts} of the held-out texts" in verdict.remarks[0]

    undecided = {"endpoint": {"url": studies.url, "model": "undecided"}}
    with pytest.raises(Problem, match="neither Yes nor No"):
        studies.built(studies.write("judged", lambda _: completion("Hmm"), judge=undecided, triples=0, texts=60))


@pytest.mark.parametrize("architecture", [{"architecture": "jumprelu"}, {"architecture": "topk", "k": 2}])
def test_a_planted_feature_is_explained_among_random_directions_that_fire_as_often(studies, architecture):
    folder = studies.folder / architecture["architecture"]
    folder.mkdir()
    axes = np.eye(tiny.WIDTH, dtype="f")[:4]
    weights = {"W_enc": axes.T.copy(), "W_dec": axes, "b_enc": np.array([-1, 0, 0, -99], "f"), "b_dec": 0 * axes[0]}
    save_file(weights | {"threshold": np.full(4, 0.5, "f")}, folder / "sae_weights.safetensors")
    (folder / "cfg.json").write_text(json.dumps(architecture | {"hook_name": "blocks.1.hook_resid_post"}))
    keys = {"block": None, "neurons": None, "dictionary": folder.name}
    path = studies.write(folder.name, about_the_planted_unit(claiming(planted.SAD)), features=[0], **keys)
    run = planted.built(path, studies.home, "agent_verdict")
    assert run.verified("agent_verdict").result.outcome == "supported"

    select = [case.prompt.text for case in run.verified("select_split").cases(1)]
    along = run.verified("agent_units").along(run.ctx, run.verified("model"), select)
    values = np.concatenate([text.values for text in along])
    sad_tokens = sum(word in planted.SAD for text in select for word in text.split())
    for unit in values.T:  # Texts that start alike have equal values, and those at the threshold all pass it.
        active = unit[unit > 0]
        assert np.sum(active > active.min() + 1e-4) < sad_tokens <= len(active)
    np.testing.assert_allclose(values.max(axis=0), 10, rtol=1e-4)
    with pytest.raises(BadInput, match="Feature 3 fires on none"):
        studies.built(studies.write("silent", features=[3], **keys))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"neurons": [48]}, "`agent.neurons` holds 48, and block 1's are 0 to 47"),
        ({"block": 4}, "There is no block 4"),
        ({"features": [1]}, "either `block` and `neurons`"),
        ({"neurons": [1, 1]}, "once"),
        ({"triples": 3}, "at least 10"),
        ({"endpoint": {"url_env": "NO_SUCH_AGENT_URL", "model": "m"}}, "the agent's http(s) URL"),
    ],
)
def test_check_refuses_bad_settings(studies, keys, cause):
    assert cause in result_of("check", studies.write("bad", **keys), code=2)["error"]


def test_check_counts_the_requests_and_sends_none(studies):
    warnings = result_of("check", studies.write("checked", calls=4))["warnings"]
    assert ("up to 120 requests" in warnings[0], studies.requests) == (True, [])


def test_the_first_page_tells_the_result_in_plain_words(honest, browser):
    answers = reports.first_page(browser, honest[1]["report"])
    assert "1 of the 1 claims were accepted" in answers["worked"]
