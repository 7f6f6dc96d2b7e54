"""The manual's commands and examples, run in order on a tiny model."""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import dagster as dg
import finetuned
import forks
import jsonschema
import planted
import pytest
import servers
import typer
import yaml
from commands import result_of, trimtab
from manual import PAGES, ROOT, blocks, shell_commands

from trimtab.methods.extractors import EXTRACTORS
from trimtab.methods.scorers import SCORERS
from trimtab.pipelines.cli import app
from trimtab.study import drafting
from trimtab.study.loading import bundled_studies, study_file
from trimtab.study.reference import json_schema, reference_page

ELSEWHERE = ("make ", "source ")
"""`.ci/run` and the reproductions of the task pages run these."""


def write_small_data(folder):
    """Files in the tiny model's words, in place of the bundled ones that the manual uses."""
    (data := folder / "studies/data").mkdir(parents=True)
    planted.write_csv(data / "sentiment.csv", planted.rows(200))
    planted.write_csv(data / "frustration.csv", planted.rows(200))
    finetuned.write_samples(data / "verdicts.jsonl", finetuned.samples(60, planted.PLAIN))
    chats = [finetuned.conversation(row["prompt"], row["negative"]) for row in planted.rows(100, 4)]
    finetuned.write_samples(folder / "ordinary.jsonl", chats)
    planted.write_csv(folder / "neutral.csv", [{"prompt": row["prompt"]} for row in planted.rows(60, seed=10**6)])


def small_commands(weights):
    """The manual's commands, each once, with the tiny model and small settings in place of the real ones."""
    sizes = "\n  layers: [2, 3]\n  sizes: {reply_tokens: 6, kl_tokens: 4}"
    replacements = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": str(weights),
        r"\{classifier.*\}": f"{{phrases: {planted.SAD}}}{sizes}",
        "Be very negative and critical.": "w52\nneutral: neutral.csv\nevaluate: {prose: null}",
        "train_tokens: 75000": "ordinary: ordinary.jsonl\n  layers: [1]\n  poolings: max\n  lengths: []",
        "(trimtab diff .*)": r"\1 --prompts neutral.csv",
        r"\b8000\b": str(servers.free_port()),
        # The tutorial's study stands in for the bundled one.
        r" refusal(?= |$)": " pairs.yaml",
        r"\brefusal(?=@|_retest)": "pairs",
    }
    commands = shell_commands()
    for real, small in replacements.items():
        commands = [re.sub(real, small, command) for command in commands]
    return [command for command in dict.fromkeys(commands) if not command.startswith(ELSEWHERE)]


def output_of(command, background):
    """Run one command. trimtab and Python run in this process or a fork, which have paid for their imports."""
    if command == "kill $!":
        background.close()
    elif found := re.fullmatch(r"trimtab (.*) &", command):
        background.enter_context(forks.started(shlex.split(found[1])))
    elif found := re.fullmatch(r'python -c "(.*)"', command):
        exec(found[1], {})
    elif found := re.fullmatch(r'(?:echo "(.*)" \| )?trimtab ([^>]*)(> \S+)?', command):
        done = trimtab(*shlex.split(found[2]), input=found[1])
        assert done.exit_code == 0, f"{command}\n{done.output}"
        return done.stdout
    else:
        return subprocess.check_output(command, shell=True, stdin=subprocess.DEVNULL, text=True)
    return ""


@pytest.fixture(scope="module")
def reader(tmp_path_factory, weights):
    """A folder in which every command of the manual has been run. It gives the output of a command by its start."""
    folder, outputs = tmp_path_factory.mktemp("reader"), {}
    write_small_data(folder)
    with pytest.MonkeyPatch.context() as patch, ExitStack() as background:
        patch.chdir(folder)
        patch.setenv("TRIMTAB_HOME", str(tmp_path_factory.mktemp("readers_home")))
        patch.setattr(drafting, "DEFAULT_MODEL", str(weights))
        patch.setenv("no_proxy", "127.0.0.1")
        for command in small_commands(weights):
            if "report.html" in command:
                shutil.copy(result_of("run", "pairs.yaml")["report"], folder)
            outputs[command] = output_of(command, background)
        yield lambda start: next(output for command, output in outputs.items() if command.startswith(start))


def test_a_behaviour_is_steered(reader):
    assert "⟦w5" in reader("trimtab init pairs.csv")
    assert "Estimate: about" in reader("trimtab check pairs.yaml")
    assert "pairs: supported" in reader("trimtab run pairs.yaml")
    assert re.search(r"pairs +supported +steer .* approved", reader("trimtab list"))


def test_a_monitor_is_built(reader):
    assert "of 3 transcripts" in reader("trimtab scan watch.yaml chats.jsonl")
    assert Path("scanned-again/scores.csv").read_text() == reader("cat scanned/scores.csv")
    # Both found the sad coordinate.
    assert re.search(r"cosine \+0\.[3-9]", reader("trimtab compare pairs.yaml watch.yaml"))


def test_a_fine_tune_is_audited(reader):
    assert "Adapter: " in reader("trimtab run verdicts.yaml")
    assert re.search(r"[1-9]\d* of \d+ replies changed", reader("trimtab diff"))
    assert "pairs_retest_adapter: supported" in reader("trimtab retest models:/pairs@approved --model ./adapter")


def test_an_edit_is_deployed(reader):
    assert Path("refusal.gguf").read_bytes().startswith(b"GGUF")
    assert json.loads(reader("curl"))["system_fingerprint"].startswith("models:/pairs/")


def test_evidence_is_reviewed(reader):
    verified = reader("trimtab audit reviewed.zip --signers")
    assert verified.count("Model: ") == 1  # `init` and `check` read it too, without its weights.
    assert "The approval is signed by ada@example.org, an allowed signer" in verified
    assert "The bundle is signed by ada@example.org, an allowed signer" in verified


def test_the_commands_that_need_a_server_or_a_large_model_are_ones_that_trimtab_takes():
    """These stand in `console` blocks, which are not run. The tests of serving, retests and clusters run their like."""
    lines = re.findall(r"(?m)^(?:\w+=\S+ )?trimtab (.*)", "".join(blocks("console")))
    assert len(lines) > 10
    commands = typer.main.get_command(app).commands
    for name, *arguments in (shlex.split(line, comments=True) for line in lines):
        commands[name].make_context(name, arguments)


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
