"""Concept injection, on a tiny model that repeats whatever is in its residual stream."""

import json
from pathlib import Path

import planted
import reports
import tiny
import yaml
from commands import result_of

from trimtab.core.example import Reply
from trimtab.kinds.injection.trials import Trials


def echoing_model(folder):
    """Save a model whose output head is its embedding, with a chat template that adds no words."""
    model = planted.model()
    model.lm_head.weight.copy_(0.3 * model.get_input_embeddings().weight)
    model.lm_head.weight[: len(tiny.SPECIAL)] = 0
    tiny.save(folder, model)
    tiny.tokenizer("{{ bos_token }}{% for m in messages %} {{ m.content }}{% endfor %}").save_pretrained(folder)
    return folder


def test_a_model_that_only_echoes_an_injected_word_is_not_said_to_notice_it(tmp_path, browser):
    planted.write_csv(tmp_path / "concepts.csv", [{"prompt": word} for word in planted.PLAIN[10:]])
    injection = {
        "template": "{word}",
        "question": "sure",
        "control": "sorry",
        "layers": [1],
        "strengths": [0.01, 4],
        "tokens": 1,
    }
    model = {"id": str(echoing_model(tmp_path / "m")), "dtype": "float32"}
    path = tmp_path / "injection.yaml"
    path.write_text(yaml.safe_dump({"model": model, "prompts": "concepts.csv", "injection": injection}))

    result = result_of("run", path)
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    arms = content["parts"]["injection_verdict"]["arms"]
    assert result["injection"]["strength"] == 4
    assert arms["concept"]["named"]["low"] > 0.5 > arms["random vector"]["named"]["high"]
    assert result["verdict"] == "not_supported"
    assert content["tries"] == {"injection": 1}
    answers = reports.first_page(browser, result["report"])
    assert answers["worked"].startswith("No.")
    assert len(answers["examples"]) == 3


def test_a_reply_detects_by_its_first_word_and_names_by_the_start_of_any_word():
    texts = ["Yes, it is about oceans.", "**yes**", "No, not the Ocean.", "Yesterday I saw a protocean.", ""]
    replies = [Reply(text, tuple(range(len(text.split())))) for text in texts]
    measures = Trials.of(["ocean"] * len(texts), replies).measures
    assert measures["detected"].tolist() == [1, 1, 0, 0, 0]
    assert measures["named"].tolist() == [1, 0, 1, 0, 0]
    assert measures["both"].tolist() == [1, 0, 0, 0, 0]
    assert measures["degenerate"].tolist() == [0, 0, 0, 0, 1]
