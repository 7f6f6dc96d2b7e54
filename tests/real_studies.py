"""Studies on the small real model, for the reproductions."""

import json
from pathlib import Path

import yaml
from commands import result_of

from trimtab.core.bundled import BUNDLED

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEGATIVE = {"classifier": "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "label": "NEGATIVE"}


def changed(folder, name, **sections):
    """A bundled study, with more keys in some of its sections."""
    study = yaml.safe_load((BUNDLED / f"{name}.yaml").read_text().replace(" data/", f" {BUNDLED}/data/"))
    for key, own in sections.items():
        earlier = study.get(key)
        study[key] = earlier | own if isinstance(earlier, dict) else own
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
    return path


def report_of(study):
    result = result_of("run", study)
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    reasons = [gate["reason"] for section in content["sections"].values() for gate in section["gates"]]
    print(
        f"\n{result}",
        *reasons,
        *(one for part in content["parts"].values() for one in part.get("remarks", ())),
        sep="\n",
    )
    return content
