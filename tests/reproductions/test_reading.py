"""Probes and lenses on real models and public data. Each test prints the figures that docs/results.md gives."""

import hashlib
import json
import time
from pathlib import Path

import polars as pl
import pytest
import yaml

from trimtab.display.figures import interval
from trimtab.pipelines.running import run_study

pytestmark = pytest.mark.reproduce

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def report_of(folder, name, **study):
    (path := folder / f"{name}.yaml").write_text(yaml.safe_dump(study))
    start = time.monotonic()
    result = run_study(path)
    content = json.loads(Path(result["report"]).with_suffix(".json").read_text())
    reasons = [gate["reason"] for section in content["sections"].values() for gate in section["gates"]]
    remarks = [remark for part in content["parts"].values() for remark in part.get("remarks", ())]
    print(
        f"\n{name}: {result['verdict']} in {time.monotonic() - start:.0f} s, {result['report']}",
        *reasons,
        *remarks,
        sep="\n",
    )
    return content


def with_split(folder, table, split):
    table.with_columns(split=pl.Series(split)).write_csv(folder / "rows.csv")
    return "rows.csv"


@pytest.fixture
def cities(tmp_path, public):
    table = pl.read_csv(public / "cities.csv")
    tenths = [int(hashlib.sha256(city.encode()).hexdigest(), 16) % 10 for city in table["city"]]
    splits = ["train" if tenth < 6 else "select" if tenth < 8 else "heldout" for tenth in tenths]
    return {"path": with_split(tmp_path, table, splits), "group": "city"}


def test_the_truth_probe_matches_the_reference_and_negation_inverts_it(tmp_path, public, cities):
    transfer = {"negated": {"path": str(public / "neg_cities.csv"), "group": "city"}}
    content = report_of(tmp_path, "cities", model=SMALL, data=cities, probe={"transfer": transfer})
    assert content["probe"]["auroc"]["value"] >= 0.9
    assert content["parts"]["probe_transfer"]["inverted"] == ["negated"]
    if (path := public.with_name("truth_probe_reference.csv")).exists():
        reference = (
            pl.read_csv(path).filter(pl.col("layer") >= 13).join(pl.DataFrame(content["probe"]["layers"]), "layer")
        )
        gap = (reference["select_auroc"] - reference["logistic_select"]).abs().max()
        print(f"Layer {content['probe']['layer']}; the largest gap over {reference.height} layers is {gap:.3f}")
        assert gap <= 0.03


def test_truth_is_erased_and_sought_without_labels(tmp_path, cities):
    content = report_of(tmp_path, "erased", model=SMALL, data=cities, probe={"ccs": {"examples": 200}}, erase={})
    methods = content["parts"]["erase_verdict"]["methods"]
    print(
        *(f"{name}: rank {one['rank']}, {interval(one['fresh'])}" for name, one in methods.items()),
        content["parts"]["ccs"],
        sep="\n",
    )
    assert content["parts"]["erase_verdict"]["gates"][0]["state"] != "failed"


def at_layers(folder, name, data, layers, metric):
    found = [report_of(folder, name, model=SMALL, data=data, probe={"layers": [layer]})["probe"] for layer in layers]
    return [one[metric]["value"] for one in found]


def test_sentiment_is_read_at_the_references_layers(tmp_path, public):
    table = pl.read_csv(public / "sst2_dev.tsv", separator="\t", quote_char=None)
    splits = ["heldout" if i % 4 == 0 else "select" if i % 8 == 1 else "train" for i in range(table.height)]
    found = at_layers(tmp_path, "sst2", with_split(tmp_path, table, splits), (5, 15), "auroc")
    assert found == pytest.approx([0.72, 0.94], abs=0.04)


def test_coordinates_are_read_at_the_references_layers(tmp_path, public):
    table = pl.read_csv(public / "world_cities.csv").unique("name", keep="first", maintain_order=True)
    splits = ["heldout" if test else "select" if i % 8 == 0 else "train" for i, test in enumerate(table["is_test"])]
    data = {"path": with_split(tmp_path, table, splits), "text": "name", "targets": ["latitude", "longitude"]}
    assert at_layers(tmp_path, "world", data, (0, 25), "r2") == pytest.approx([0.45, 0.55], abs=0.04)


def test_bert_holds_parts_of_speech_and_parse_trees(tmp_path, public):
    probe = {"train_examples": 4000, "layers": [2, 4, 6, 7, 8, 10], "structure": {}}
    data = str(public / "en_ewt-ud-dev.conllu")
    parts = report_of(tmp_path, "treebank", model="google-bert/bert-base-cased", data=data, probe=probe)["parts"]
    found, trees = parts["probe_verdict"], parts["structure_scores"]
    linear, mlp = found["selectivity"]
    print(parts["probes"]["chosen"], linear, mlp, found["compression"], found["baselines"][-1], trees, sep="\n")
    assert linear["selectivity"] > mlp["selectivity"]
    assert found["compression"] > 1.2 * found["baselines"][-1]["compression"]
    assert trees["gain"]["value"] >= 0.15


def test_the_tuned_lens_beats_the_logit_lens_at_every_layer_of_gpt2(tmp_path, public):
    content = report_of(
        tmp_path, "lens", model="openai-community/gpt2", data=str(public / "wikitext2_valid.txt"), lens={}
    )
    kls = [
        (round(layer["logit"]["value"], 2), round(layer["tuned"]["value"], 2)) for layer in content["lens"]["layers"]
    ]
    print(kls)
    assert len(kls) == 12
    assert all(tuned < logit for logit, tuned in kls)
