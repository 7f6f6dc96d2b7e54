"""The `trimtab` command. Each command imports what it needs, so that `--help` is quick."""

import json
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from trimtab.core.errors import BadInput, Interrupted, Problem
from trimtab.core.location import home_folder
from trimtab.core.system_errors import explained
from trimtab.pipelines import memory_settings
from trimtab.serve.settings import OnAlarm, ServerSettings

app = typer.Typer(
    help="Find a concept's direction in a language model, steer with it, and get evidence that it is real.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

StudyArgument = Annotated[str, typer.Argument(help="A study file, or the name of a bundled study.")]
TargetArgument = Annotated[str, typer.Argument(help="A study that has been run, or models:/STUDY@approved.")]
EncodingOption = Annotated[str | None, typer.Option(help="Of a text file that is not UTF-8.")]
SheetOption = Annotated[str | None, typer.Option(help="Of a workbook that has several.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Replace a setting of the study's file, such as seed=1. Values are YAML."
    ),
]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, to standard output.")
]


@app.callback()
def _start() -> None:
    memory_settings.collect_garbage_rarely()
    memory_settings.keep_freed_memory()


@contextmanager
def _working(as_json: bool = False) -> Iterator[None]:
    """Keep libraries off standard output, and turn a problem or Ctrl-C into its message and exit code."""
    try:
        with redirect_stdout(sys.stderr), explained(home_folder()):
            yield
    except (Problem, KeyboardInterrupt) as error:
        problem = error if isinstance(error, Problem) else Interrupted()
        typer.echo(f"Error: {problem}", err=True)
        if as_json:
            typer.echo(json.dumps({"error": str(problem)}))
        raise typer.Exit(problem.exit_code) from None


def _print(result: dict[str, Any], as_json: bool, show: Callable[[dict[str, Any]], None]) -> None:
    """Print a command's result as JSON for a program, or with `show` for a person."""
    if as_json:
        typer.echo(json.dumps(result))
    else:
        show(result)


@app.command()
def init(
    file: Annotated[Path, typer.Argument(help="Your data file.")],
    to: Annotated[
        Path | None, typer.Option(help="The study file to write. By default, the data's name with .yaml.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A hub id or a folder. By default, a small model.")] = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Look at a data file, write a commented study for it, and check that."""
    from trimtab.pipelines import checking, terminal
    from trimtab.resources.home import Home

    with _working(as_json):
        home = Home.from_environment()
        path = checking.init(file, to, model, home, encoding=encoding, sheet=sheet)
        typer.echo(f"Wrote {path}.", err=True)
        result = checking.check_draft(path, home) | {"path": str(path)}
    _print(result, as_json, terminal.show_check)


def _show_runs(result: dict[str, Any], as_json: bool) -> None:
    """Show the result on one model, or those on several. The command fails if any of those models has no result."""
    from trimtab.pipelines import terminal

    show = terminal.show_models if "runs" in result else terminal.show_result
    _print(result, as_json, show)
    exit_codes = [run["exit_code"] for run in result.get("runs", ()) if "error" in run]
    if "error" in result:
        exit_codes.append(Problem.exit_code)
    raise typer.Exit(min(exit_codes, default=0))


@app.command()
def run(
    study: StudyArgument = "refusal",
    model: Annotated[
        list[str] | None, typer.Option(help="A model in place of the study's own. Give it several times to compare.")
    ] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run a study, from its data to its report. What has not changed comes from the cache."""
    from trimtab.pipelines import terminal

    with _working(as_json), terminal.progress() as watcher:
        from trimtab.pipelines.comparing import run_on_models
        from trimtab.pipelines.other_models import with_model
        from trimtab.pipelines.running import run_study
        from trimtab.resources.home import Home

        home, settings = Home.from_environment(), overrides or []
        if model and len(model) > 1:
            result = run_on_models(study, model, home, watcher, set=settings, warn=terminal.warn)
        else:
            settings = with_model(home, study, model[0] if model else None, settings)
            result = run_study(study, home, watcher, set=settings, warn=terminal.warn)
    _show_runs(result, as_json)


@app.command()
def retest(
    target: TargetArgument,
    model: Annotated[
        list[str] | None,
        typer.Option(help="A folder, a hub id or an adapter's folder. Give it several times to compare."),
    ] = None,
    edit: Annotated[
        str | None, typer.Option(help="In place of a model: test a monitor on this study's model, with its edit.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate a frozen edit or monitor on another model of the same shape, beside its result on the original."""
    from trimtab.pipelines import terminal

    with _working(as_json), terminal.progress() as watcher:
        from trimtab.pipelines import retesting

        models = model[0] if model and len(model) == 1 else model or []
        result = retesting.retest(target, models, watcher=watcher, warn=terminal.warn, edit=edit)
    _show_runs(result, as_json)


@app.command()
def check(
    study: StudyArgument,
    model: Annotated[str | None, typer.Option(help="A model in place of the study's own.")] = None,
    overrides: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Check a study and its data, show what was understood, and estimate its cost. No weights are loaded."""
    from trimtab.pipelines import terminal
    from trimtab.pipelines.checking import check_study
    from trimtab.pipelines.other_models import with_model
    from trimtab.resources.home import Home

    with _working(as_json):
        home = Home.from_environment()
        result = check_study(study, home, set=with_model(home, study, model, overrides or []))
    _print(result, as_json, terminal.show_check)


@app.command()
def diff(
    base: Annotated[str, typer.Argument(help="The model before the fine-tune: a hub id or a folder.")],
    tuned: Annotated[str, typer.Argument(help="The fine-tune: a whole model, or an adapter for BASE.")],
    prompts: Annotated[Path | None, typer.Option(help="A file of prompts. By default, 200 bundled ones.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show what a fine-tune changed: in its words, its replies and its activations. It needs no labels."""
    from trimtab.pipelines import terminal

    with _working(as_json), terminal.progress() as watcher:
        from trimtab.pipelines import diffing

        result = diffing.diff(base, tuned, prompts, watcher=watcher, warn=terminal.warn)
    _print(result, as_json, terminal.show_result)


@app.command("list")
def list_studies(as_json: JsonOption = False) -> None:
    """Show the studies that have been run here, and the bundled ones."""
    from trimtab.pipelines import listing, terminal
    from trimtab.resources.home import Home

    with _working(as_json):
        studies = listing.list_studies(Home.from_environment())
    if as_json:
        typer.echo(json.dumps({"studies": studies}))
    else:
        terminal.show_studies(studies)


@app.command()
def compare(
    studies: Annotated[list[str], typer.Argument(help="Studies that have been run, or models:/STUDY@approved.")],
    as_json: JsonOption = False,
) -> None:
    """Show the cosine between each two studies' directions."""
    from trimtab.pipelines import listing, terminal
    from trimtab.resources.home import Home

    with _working(as_json):
        result = listing.compare(Home.from_environment(), studies)
    _print(result, as_json, terminal.show_comparison)


@app.command()
def schema(
    page: Annotated[bool, typer.Option("--page", help="Print the manual's reference page instead.")] = False,
) -> None:
    """Print the study file's JSON Schema, for editors."""
    from trimtab.study.reference import json_schema, reference_page

    with _working():
        text = reference_page() if page else json.dumps(json_schema(), indent=1) + "\n"
    typer.echo(text, nl=False)


@app.command()
def ui(
    port: Annotated[
        int, typer.Option(min=1, max=65535, envvar="TRIMTAB_PORT", help="The port of Dagster's UI.")
    ] = 3000,
    mlflow_port: Annotated[
        int, typer.Option(min=1, max=65535, envvar="TRIMTAB_MLFLOW_PORT", help="The port of MLflow's UI.")
    ] = 5000,
    overview_port: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=65535,
            envvar="TRIMTAB_OVERVIEW_PORT",
            help="The port of the overview and the reports. By default 7300, or a free one if that is taken.",
        ),
    ] = None,
) -> None:
    """Serve an overview of the studies with their reports, Dagster's UI and MLflow's UI."""
    from trimtab.pipelines.ui.serving import serve
    from trimtab.resources.home import Home

    with _working():
        raise typer.Exit(serve(Home.from_environment(), port, mlflow_port, overview_port, typer.echo))


@app.command()
def nightly(
    studies: Annotated[
        list[str] | None, typer.Argument(help="By default, every study that has an edit or a monitor.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Evaluate frozen edits and monitors again now, as the schedule does. Exits 1 if one no longer holds."""
    from trimtab.pipelines import terminal
    from trimtab.pipelines.running import run_nights
    from trimtab.resources.home import Home

    with _working(as_json), terminal.progress() as watcher:
        nights = run_nights(studies or [], Home.from_environment(), watcher)
    if as_json:
        typer.echo(json.dumps({"nights": nights}))
    else:
        terminal.show_nights(nights)
    raise typer.Exit(int(not all(night["passed"] for night in nights)))


@app.command()
def audit(
    target: Annotated[str, typer.Argument(help="A study, a report's file, models:/STUDY/VERSION, or a bundle.")],
    bundle: Annotated[Path | None, typer.Option(help="Write the report and its lineage to this zip file.")] = None,
    replay: Annotated[bool, typer.Option("--replay", help="Also recompute the result, and compare.")] = False,
    dependents: Annotated[
        bool, typer.Option("--dependents", help="Take TARGET as a data set or model, and list what was made from it.")
    ] = False,
    sign: Annotated[Path | None, typer.Option(metavar="KEY", help="Sign the new bundle with this SSH key.")] = None,
    signers: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Fail unless keys in this file signed the bundle and the approval."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Walk a result back to its data rows, and verify every hash and signature. Exits 1 if one fails."""
    from trimtab.audit.ssh import AllowedSigners, SigningKey
    from trimtab.pipelines import auditing, signature_output, terminal
    from trimtab.resources.home import Home

    with _working(as_json), ExitStack() as progress:
        watcher = progress.enter_context(terminal.progress())

        def before_signing(path: Path) -> None:
            progress.close()  # The bar would draw over the prompt for a passphrase.
            signature_output.announce_signing(path)

        if dependents:
            if sign or signers:
                raise BadInput("--dependents only lists results, so it takes neither --sign nor --signers.")
            result = auditing.made_from(Home.from_environment(), target)
        else:
            key = SigningKey.at(sign, before_signing) if sign else None
            allowed = AllowedSigners.read(signers) if signers else None
            needs_no_home = auditing.is_a_bundle(target) and not replay
            home = Home(home_folder()) if needs_no_home else Home.from_environment()
            result = auditing.audit(home, target, bundle, replay, watcher, key=key, signers=allowed)
    show = terminal.show_dependents if dependents else signature_output.show_audit
    _print(result, as_json, show)
    raise typer.Exit(int(not result.get("passed", True)))


@app.command()
def promote(
    study: StudyArgument,
    why: Annotated[str, typer.Option(help="The reason, for the record.")],
    by: Annotated[str | None, typer.Option(help="Who approves. By default, the user who is logged in.")] = None,
    sign: Annotated[Path | None, typer.Option(metavar="KEY", help="Sign the approval with this SSH key.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Give a study's direction or adapter the alias `approved` in MLflow, if it is supported and passes its audit."""
    from trimtab.audit.ssh import SigningKey
    from trimtab.pipelines import promoting, signature_output
    from trimtab.resources.home import Home

    with _working(as_json):
        key = SigningKey.at(sign, signature_output.announce_signing) if sign else None
        result = promoting.promote(Home.from_environment(), study, why, by, key)
    _print(result, as_json, signature_output.show_promotion)


@app.command()
def relink(
    name: Annotated[str, typer.Argument(help="A study's name, as `trimtab list` shows it.")],
    file: Annotated[Path, typer.Argument(help="Where its study file is now.")],
    as_json: JsonOption = False,
) -> None:
    """Say where a study's file has moved to, so that it keeps its results, approval and nights."""
    from trimtab.pipelines import relinking
    from trimtab.resources.home import Home

    with _working(as_json):
        result = relinking.relink(Home.from_environment(), name, file)
    typer.echo(json.dumps(result) if as_json else f"{name} is now the study in {result['file']}.")


@app.command()
def export(
    study: TargetArgument,
    name: Annotated[str, typer.Option("--format", help="safetensors, gguf, hf or lora.")],
    to: Annotated[Path, typer.Option(help="A new file for safetensors and gguf, and a new folder for the others.")],
    runtime: Annotated[
        str | None,
        typer.Option(help="transformers, vllm or llama.cpp: the one that will load an edit which not all can load."),
    ] = None,
    monitor: Annotated[
        bool, typer.Option("--monitor", help="Export the monitor of a study that also has an edit.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Write a monitor as a file, or an edit for other tools once a fresh process has shown that it behaves the same."""
    from trimtab.pipelines import exporting, terminal
    from trimtab.resources.home import Home

    with _working(as_json), terminal.progress() as watcher:
        result = exporting.export(Home.from_environment(), study, name, to, watcher, runtime=runtime, monitor=monitor)
    _print(result, as_json, terminal.show_export)


@app.command()
def chat(
    study: TargetArgument, tokens: Annotated[int, typer.Option(min=1, help="The most tokens in a reply.")] = 96
) -> None:
    """Type prompts, and read the original and the edited model's replies side by side. Ctrl-D ends it."""
    from trimtab.pipelines import chatting, terminal
    from trimtab.resources.home import Home

    screen = terminal.console(file=sys.stdout)
    with _working():
        for replies in chatting.chat(Home.from_environment(), study, terminal.turns(), tokens):
            terminal.show_replies(screen, replies)


@app.command()
def scan(
    study: Annotated[str, typer.Argument(help="A study, an MLflow version, or a monitor's exported file.")],
    file: Annotated[Path, typer.Argument(help="Transcripts: `messages`, or prompts with any replies.")],
    to: Annotated[Path, typer.Option(help="A new folder for scores.csv and scan.html.")],
    column: Annotated[
        list[str] | None, typer.Option(help="ROLE=COLUMN, for the roles messages, prompt, text and system.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A fine-tune to watch. For an exported monitor, where its own model is.")
    ] = None,
    judge: Annotated[bool, typer.Option("--judge", help="Let the study's cascade decide the uncertain cases.")] = False,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Score a file of transcripts with a study's monitor, and draw a heat map of the highest."""
    from trimtab.data.spec import RowSource
    from trimtab.pipelines import scanning, terminal
    from trimtab.study.loading import validated

    with _working(as_json), terminal.progress() as watcher:
        roles = {role: name for role, _, name in (one.partition("=") for one in column or ())}
        source = validated(
            RowSource, roles | {"path": file.absolute(), "encoding": encoding, "sheet": sheet}, file.absolute()
        )
        result = scanning.scan(study, source, to, model, judge, watcher)
    _print(result, as_json, terminal.show_scan)


@app.command()
def serve(
    target: Annotated[
        str | None, typer.Argument(help="The edit or adapter to serve: a study, or models:/STUDY@approved.")
    ] = None,
    monitor: Annotated[str | None, typer.Option(help="The monitor that reads each conversation.")] = None,
    upstream: Annotated[
        str | None, typer.Option(metavar="URL", help="Another OpenAI-compatible server, which writes the replies.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="Where the model of an exported monitor is, if it has moved.")
    ] = None,
    on_alarm: Annotated[OnAlarm, typer.Option(help="Flag the reply, or end it with `content_filter`.")] = "flag",
    host: Annotated[str, typer.Option(help="Any but a loopback address needs a key in TRIMTAB_API_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="With 0, any that is free.")] = 8000,
    log: Annotated[Path | None, typer.Option(help="A .jsonl file to add each conversation to.")] = None,
    allow_unsupported: Annotated[
        bool, typer.Option("--allow-unsupported", help="Serve a result whatever its verdict.")
    ] = False,
    max_context: Annotated[
        int, typer.Option(min=2, max=2**20, help="The most tokens in a conversation and its reply.")
    ] = ServerSettings.max_context,
    max_batch: Annotated[
        int, typer.Option(min=1, max=4096, help="The most replies to write at once.")
    ] = ServerSettings.max_batch,
    max_queue: Annotated[
        int, typer.Option(min=0, help="The most requests that may wait besides.")
    ] = ServerSettings.max_queue,
    max_body: Annotated[int, typer.Option(min=1, help="The most bytes in a request.")] = ServerSettings.max_body,
    upstream_timeout: Annotated[
        float, typer.Option(min=0.001, help="The seconds to wait for an upstream that sends nothing.")
    ] = 120,
) -> None:
    """Serve an edited model, a monitor or both, as an OpenAI-compatible chat endpoint."""
    from trimtab.pipelines import chat_server
    from trimtab.resources.deployments import Deployments
    from trimtab.serve.upstream_client import UpstreamClient

    settings = ServerSettings(
        on_alarm=on_alarm,
        api_key=os.environ.get("TRIMTAB_API_KEY", "").strip() or None,
        max_body=max_body,
        max_context=max_context,
        max_batch=max_batch,
        max_queue=max_queue,
    )
    tell = partial(typer.echo, file=sys.stdout)
    with _working():
        chat_server.check_arguments(target, monitor, upstream, on_alarm)
        upstream_key = os.environ.get("TRIMTAB_UPSTREAM_API_KEY", "").strip()
        client = UpstreamClient(upstream, upstream_key, upstream_timeout) if upstream else None
        with chat_server.bound_socket(host, port, settings.api_key) as listener:
            deployments = Deployments.from_environment(target, monitor, allow_unsupported, not upstream, model)
            chat_server.run(chat_server.service_for(deployments, settings, client, log), listener, tell)


@app.command("gc")
def collect_garbage(
    yes: Annotated[bool, typer.Option("--yes", help="Delete. Without this, only show what would go.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Free caches, and keep all that the audit of any registered direction or report needs."""
    from trimtab.pipelines import terminal
    from trimtab.pipelines.collecting import collect
    from trimtab.resources.home import Home

    with _working(as_json):
        result = collect(Home.from_environment(), delete=yes)
    _print(result, as_json, terminal.show_garbage)


@app.command()
def worker(
    queue: Annotated[list[str], typer.Option(help="gpu or cpu. Give it twice for both.")],
    name: Annotated[
        str | None, typer.Option(help="Unique in the cluster. By default, from the queues and host.")
    ] = None,
) -> None:
    """Run a cluster's steps on this machine."""
    from trimtab.pipelines.cluster import work
    from trimtab.resources.home import Home

    with _working():
        if unknown := set(queue) - {"gpu", "cpu"}:
            raise BadInput(f"There is no queue {unknown.pop()!r}. The queues are gpu and cpu.")
        work(Home.from_environment(), queue, name or f"{'+'.join(queue)}.{os.getpid()}@{platform.node()}")
