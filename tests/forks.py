"""Runs trimtab's commands in a new process without paying again for the third-party imports, which take seconds.

The process is forked from a server that has imported those libraries, and nothing of trimtab. That server has a
random hash seed of its own. A test about imports or the installed `trimtab` program needs a new interpreter, which
`commands.started` gives.
"""

import gc
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

LIBRARIES = [
    "dagster",
    "great_expectations",
    "matplotlib.figure",
    "mlflow",
    "mlflow.store.tracking.sqlalchemy_store",
    "scipy.stats",
    "sklearn.linear_model",
    "torch",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
TIMEOUT_SECONDS = 1500


def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    return context


def result_of(function, *arguments):
    """Call a function in a new process."""
    with ProcessPoolExecutor(1, _context(), initializer=gc.freeze) as executor:
        return executor.submit(function, *arguments).result(TIMEOUT_SECONDS)


@contextmanager
def started(*commands, environment=(), source=None, cwd=None):
    """Start the commands, each a list of arguments, in one new process, which is killed when the block ends.

    It yields a function that waits for every command to succeed, and returns the standard output. `source` is a folder
    that holds a `trimtab` package to run in place of the checkout's.
    """
    arguments = [[str(argument) for argument in command] for command in commands]
    variables = os.environ | {name: str(value) for name, value in dict(environment).items()}
    with tempfile.TemporaryDirectory() as folder:
        stdout = Path(folder, "stdout")
        stderr = Path(folder, "stderr")
        job = (arguments, variables, source, cwd or Path.cwd(), stdout, stderr)
        process = _context().Process(target=_run, args=job)

        def output():
            process.join(TIMEOUT_SECONDS)
            assert process.exitcode == 0, stdout.read_text() + stderr.read_text()
            return stdout.read_text()

        process.start()
        try:
            yield output
        finally:
            process.kill()
            process.join()


def output_of(*commands, **options):
    """Run the commands as `started` does, and return their standard output."""
    with started(*commands, **options) as output:
        return output()


def _run(commands, variables, source, cwd, stdout, stderr):
    """What the new process does."""
    gc.freeze()
    for descriptor, path in ((1, stdout), (2, stderr)):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    if source:
        # The editable install's finder would supply from the checkout whatever the source lacks.
        sys.meta_path[:] = [finder for finder in sys.meta_path if not finder.__module__.startswith("__editable__")]
        sys.path.insert(0, str(source))
        os.environ["PYTHONPATH"] = os.pathsep.join([str(source), os.environ["PYTHONPATH"]])  # For its own subprocesses.

    from trimtab.pipelines.cli import app

    for command in commands:
        exit_code = app(command, standalone_mode=False)
        assert not exit_code, command
    if source:
        files = [module.__file__ for name, module in sys.modules.items() if name.split(".")[0] == "trimtab"]
        assert all(Path(file).is_relative_to(source) for file in files if file), files
