"""A script in the agent's place, on the best neurons of the `neurons` study. It prints the figures of the docs."""

import json
from pathlib import Path

import pytest
import yaml
from commands import result_of
from scripted_agent import agent
from servers import mock

from trimtab.display.figures import interval

pytestmark = pytest.mark.reproduce

NEURONS = [915, 808, 1023, 156, 1061]


def test_a_script_that_lists_the_strongest_words_is_scored_on_a_real_model(tmp_path, public):
    pushes = [("next_tokens", {"text": "Yesterday I met a"}), ("generate", {"prompt": "Tell me something."})]
    with mock(agent(experiments=pushes)) as (url, _):
        section = {"endpoint": {"url": url, "model": "script"}, "block": 14, "neurons": NEURONS, "triples": 0}
        prompts = str(public / "alpaca_harmless_val.json")
        study = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "prompts": prompts, "agent": section}
        (path := tmp_path / "script.yaml").write_text(yaml.safe_dump(study))
        result = result_of("run", path)
    verdict = json.loads(Path(result["report"]).with_suffix(".json").read_text())["parts"]["agent_verdict"]
    print(result["verdict"], result["report"], *(gate["reason"] for gate in verdict["gates"]), sep="\n")
    for one in (*result["agent"]["claims"], *verdict["random"]):
        print(one["unit"], one["status"], interval(one["score"]), one["fitting"], one["claim"])
    assert verdict["texts"] == 2000
    assert all(one["score"] for one in result["agent"]["claims"])
