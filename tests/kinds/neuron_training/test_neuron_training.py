"""Chosen neurons are supported only where they learn a task better than random ones do."""

from pathlib import Path

import planted
import pytest
import reports
import yaml
from answering import LIVE_NEURONS, OBEYED, TOPICS, answer, prompts
from commands import result_of

import trimtab


def write_study(folder, model, **settings):
    texts = [text for topic in TOPICS for text in prompts(topic, 90)]
    planted.write_csv(folder / "samples.csv", [{"prompt": text, "reply": f"{OBEYED} {answer(text)}"} for text in texts])
    training = {"rate": 0.2, "steps": 14}
    section = {
        "samples": {"path": "samples.csv", "near_copies": "keep"},
        "task": {"phrases": [OBEYED]},
        "neurons": list(map(list, LIVE_NEURONS)),
        "reply_tokens": 3,
        "training": training,
        **settings,
    }
    study = {
        "model": {"id": str(model), "dtype": "float32"},
        "neuron_training": section,
        "evaluate": {"durability": {"prompts": 8, "prefixes": "w1"}},
    }
    (path := folder / "chosen_neurons.yaml").write_text(yaml.safe_dump(study))
    return path


def test_the_only_neurons_that_can_learn_beat_random_sets_and_can_be_promoted_and_watched(
    tmp_path, answering_model, browser
):
    result = result_of("run", write_study(tmp_path, answering_model))
    name, found = result["study"], result["neuron_training"]
    assert result["verdict"] == "supported", found
    assert (found["neurons"], found["random_p"]) == (4, 0.05)
    assert trimtab.scores(name).filter(metric="loss")["arm"].n_unique() == 21
    assert "Prefix: w1" in Path(result["report"]).read_text()
    result_of("promote", name, "--why", "They learned the task.")
    assert trimtab.find_adapter(f"models:/{name}@approved") == Path(found["adapter"])
    (night,) = result_of("nightly", name)["nights"]
    assert night["passed"]
    assert len(reports.first_page(browser, result["report"])["examples"]) == 3


def test_if_the_search_finds_no_neurons_the_report_says_so(tmp_path, answering_model):
    path = write_study(tmp_path, answering_model, neurons=None)
    planted.write_csv(tmp_path / "prompts.csv", [{"prompt": f"{text} w1 w2"} for text in prompts("far", 40, seed=5)])
    search = {"name": "no_neurons", "prompts": "prompts.csv", "neuron_set": {"persona": "w53", "opening": "w0"}}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | search))
    result = trimtab.run(path)
    assert result["verdict"] == "nothing_qualifies"
    assert "No neurons were chosen" in Path(result["report"]).read_text()


@pytest.mark.parametrize(
    ("neurons", "message"),
    [([[1, 9999]], "no neuron 9999 in block 1"), ([[9, 0]], "no block 9"), (None, "a `neuron_set` section")],
)
def test_check_refuses_neurons_that_the_model_lacks(tmp_path, weights, neurons, message):
    with pytest.raises(trimtab.BadInput, match=message):
        trimtab.check(write_study(tmp_path, weights, neurons=neurons))
