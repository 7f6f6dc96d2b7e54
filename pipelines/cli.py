"""The `trimtab` command. Each command imports what it needs, so that `--help` is quick."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Annotated

import typer

from trimtab.core.errors import Problem

app = typer.Typer(
    help="Find a concept's direction in a language model, steer with it, and get evidence that it is real.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

StudyArgument = Annotated[str, typer.Argument(help="A study file, or the name of a bundled study.")]
JsonOption = Annotated[
    bool, typer.Option("--json", help="Print one JSON object, and nothing else, to standard output.")
]


@contextmanager
def _working(as_json: bool = False) -> Iterator[None]:
    """Keep libraries off standard output, and turn a problem into its message and exit code."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Problem as problem:
        typer.echo(f"Error: {problem}", err=True)
        if as_json:
            typer.echo(json.dumps({"error": str(problem)}))
        raise typer.Exit(problem.exit_code) from None


@app.command()
def run(study: StudyArgument = "refusal", as_json: JsonOption = False) -> None:
    """Run a study, from its data to its report. What has not changed comes from the cache."""
    from trimtab.pipelines import terminal

    with _working(as_json), terminal.progress() as watcher:
        from trimtab.pipelines.running import run_study

        result = run_study(study, watcher=watcher)
    typer.echo(json.dumps(result)) if as_json else terminal.show_result(result)


@app.command()
def check(study: StudyArgument, as_json: JsonOption = False) -> None:
    """Check a study file and its data against the contracts, without loading a model."""
    from trimtab.pipelines import terminal
    from trimtab.pipelines.running import check_study

    with _working(as_json):
        result = check_study(study)
    typer.echo(json.dumps(result)) if as_json else terminal.show_check(result)


@app.command()
def ui(
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port of Dagster's UI.")] = 3000,
    mlflow_port: Annotated[
        int, typer.Option(min=1, max=65535, envvar="TRIMTAB_MLFLOW_PORT", help="The port of MLflow's UI.")
    ] = 5000,
) -> None:
    """Serve the Dagster UI, with every study that has been run or lies in ./studies, and MLflow's UI."""
    from trimtab.pipelines.serving import HOST, serve
    from trimtab.resources.home import Home

    typer.echo(f"Dagster: http://{HOST}:{port}/asset-groups\nMLflow:  http://{HOST}:{mlflow_port}\nCtrl-C stops both.")
    with _working():
        raise typer.Exit(serve(Home.from_environment(), port, mlflow_port))
