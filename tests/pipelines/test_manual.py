"""The manual's commands and examples, run in order on a tiny model."""

import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import adapters
import dagster as dg
import forks
import jsonschema
import planted
import pytest
import yaml
from commands import result_of, trimtab

from trimtab.methods.extractors import EXTRACTORS
from trimtab.methods.scorers import SCORERS
from trimtab.study import drafting
from trimtab.study.loading import bundled_studies, study_file
from trimtab.study.reference import json_schema, reference_page

ROOT = Path(__file__).parents[2]
PAGES = [
    ROOT / "docs/tutorial.md",
    ROOT / "README.md",
    *sorted(set((ROOT / "docs").glob("*.md")) - {ROOT / "docs/tutorial.md"}),
]
ELSEWHERE = ("make ", "source ")
"""`.ci/run` and the reproduction of the tutorial run these."""


def blocks(language, pages=PAGES):
    return [block for page in pages for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


@pytest.fixture(scope="module")
def reader(tmp_path_factory, weights):
    """A folder in which every command of the manual has been run. It gives each one's output."""
    folder, outputs = tmp_path_factory.mktemp("reader"), {}
    (folder / "studies/data").mkdir(parents=True)
    planted.write_csv(folder / "studies/data/sentiment.csv", planted.rows(200))
    adapters.random_adapter(weights, folder / "adapter", scale=0.02)
    monitor = {"ordinary": "chats.jsonl", "layers": [1], "poolings": "max", "lengths": []}
    (folder / "watch.yaml").write_text(yaml.safe_dump({"model": str(weights), "data": "pairs.csv", "monitor": monitor}))
    chats = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["negative"]}]
        for row in planted.rows(100, 4)
    ]
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    planted.write_csv(folder / "neutral.csv", [{"prompt": row["prompt"]} for row in planted.rows(60, seed=10**6)])
    tiny = f"{{phrases: {planted.SAD}}}\n  layers: [2, 3]\n  sizes: {{reply_tokens: 6, kl_tokens: 4}}\n"
    tiny += "neutral: neutral.csv\nevaluate: {prose: null}"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(drafting, "DEFAULT_MODEL", str(weights))
        for line in dict.fromkeys(
            line.split("  #")[0].strip() for block in blocks("sh") for line in block.splitlines()
        ):
            if "watch.yaml" in line and "watch" not in outputs:
                outputs["watch"] = result_of("run", "watch.yaml")
            if "report.html" in line:
                shutil.copy(result_of("run", "pairs.yaml")["report"], folder)
            if found := re.fullmatch(r'(?:echo "(.*)" \| )?trimtab ([^>]*)(> \S+)?', line):
                done = trimtab(*shlex.split(found[2]), input=found[1])
                assert done.exit_code == 0, f"{line}\n{done.output}"
                outputs[line] = done.stdout
            elif not line.startswith(ELSEWHERE):
                subprocess.run(re.sub(r"\{classifier.*\}", tiny, line), shell=True, check=True)
        yield outputs


def test_the_commands_do_what_the_manual_says(reader):
    assert "⟦w5" in reader["trimtab init pairs.csv"]
    assert "Estimate: about" in reader["trimtab check pairs.yaml"]
    assert "pairs: supported" in reader["trimtab run pairs.yaml"]
    assert re.search(r"pairs +supported +steer .* approved", reader["trimtab list"])
    assert re.search(
        r"cosine \+0\.[3-9]", reader["trimtab compare pairs.yaml watch.yaml"]
    )  # Both found the sad coordinate.
    assert "pairs_retest_adapter: supported" in reader["trimtab retest models:/pairs@approved --model ./adapter"]
    assert "of 100 transcripts" in reader["trimtab scan watch.yaml chats.jsonl --to scanned"]


@pytest.fixture
def registries(monkeypatch):
    for registry in (EXTRACTORS, SCORERS):
        for name in ("_methods", "_code"):
            monkeypatch.setattr(registry, name, dict(getattr(registry, name)))


def test_the_python_examples_run(reader, weights, registries, capsys):
    names = {"__name__": "example"}
    for block in blocks("python"):
        exec(block.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(weights)), names)
    assert "supported shape:" in capsys.readouterr().out
    dg.Definitions.validate_loadable(names["defs"])
    assert names["verdict_for_the_dashboard"]() == "supported"
    assert names["defs"].resolve_job_def("run_pairs").execute_in_process().success


@pytest.mark.not_simulated
def test_the_example_plug_ins_get_the_whole_report_and_recompute_when_edited(tmp_path, weights, home, registries):
    (extractor,), scorer = (
        blocks("python", [ROOT / "docs/architecture.md"]),
        blocks("python", [ROOT / "docs/python.md"])[-1],
    )
    assert len(extractor.splitlines()) < 40
    (plugin := tmp_path / "ours.py").write_text(extractor + scorer)
    evaluate = {"prose": None, "transfer": {"brief": {"path": "other.csv", "scorer": {"shorter_than": 3}}}}
    planted.write_csv(tmp_path / "other.csv", [{"prompt": row["prompt"]} for row in planted.rows(9, 55)])
    path = planted.write_study(
        tmp_path, weights, planted.rows(200), name="median", extract="median_difference", evaluate=evaluate
    )
    result = json.loads(forks.output_of(["run", path, "--json"], environment={"TRIMTAB_PLUGINS": plugin}))
    page = Path(result["report"]).read_text()
    assert result["verdict"] == "supported"
    assert all(
        part in page for part in ("median_difference", "searched placebos", "its cosine with itself", "under 3 words")
    )

    vectors = []
    for code in (extractor, extractor.replace(") - np", ") * 2 - np")):
        plugin.write_text(code + scorer)
        exec(compile(code + scorer, plugin, "exec"), {"__name__": "ours"})
        vectors.append(planted.built(path, home, "directions").verified("directions").by_name["2@reply"].vector)
    assert (vectors[0] != vectors[1]).any()


def test_the_schema_and_reference_are_current_and_every_study_in_the_manual_meets_them():
    schema = json_schema()
    assert json.loads((ROOT / "docs/study.schema.json").read_text()) == schema, "Run `make docs`."
    assert (ROOT / "docs/reference.md").read_text() == reference_page(), "Run `make docs`."
    texts = [*blocks("yaml"), *(path.read_text() for path in bundled_studies().values())]
    studies = [keys for text in texts if "model" in (keys := yaml.safe_load(text)) and len(keys) > 1]
    assert len(studies) > 15
    validator = jsonschema.Draft202012Validator(schema)
    for keys in studies:
        study_file(ROOT / "study.yaml", keys)
        validator.validate(keys)
    for wrong in (
        {"steer": {"kl_budgte": 1}},
        {"steer": {"behaviour": {"phrase": ["a"]}}},
        {"extract": {"method": "pca"}},
    ):
        assert not validator.is_valid(studies[0] | wrong)


def test_every_link_of_the_manual_leads_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings
            ], (page.name, anchor)
