"""Runs trimtab's commands in a new process without paying again for the imports, which take seconds.

The process is forked from a server that has imported `startup/preloaded.py`. That server has a random hash seed of
its own. A test about imports or the installed `trimtab` program needs a new interpreter, which `commands.started`
gives.
"""

import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from call_stack import call_with_room

TIMEOUT_SECONDS = 1500


def _context():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["preloaded"])
    return context


def result_of(function, *arguments):
    """Call a function in a new process."""
    with ProcessPoolExecutor(1, _context()) as executor:
        return executor.submit(call_with_room, function, *arguments).result(TIMEOUT_SECONDS)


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
        process = _context().Process(target=call_with_room, args=(_run, *job))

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


def _trimtabs_modules():
    return [name for name in sys.modules if name.split(".")[0] == "trimtab"]


def _run(commands, variables, source, cwd, stdout, stderr):
    """What the new process does."""
    for descriptor, path in ((1, stdout), (2, stderr)):
        with path.open("w") as file:
            os.dup2(file.fileno(), descriptor)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(cwd)
    if source:
        for name in _trimtabs_modules():
            del sys.modules[name]
        # The editable install's finder would supply from the checkout whatever the source lacks.
        sys.meta_path[:] = [finder for finder in sys.meta_path if not finder.__module__.startswith("__editable__")]
        sys.path.insert(0, str(source))
        os.environ["PYTHONPATH"] = os.pathsep.join([str(source), os.environ["PYTHONPATH"]])  # For its own subprocesses.

    from trimtab.pipelines.cli import app

    for command in commands:
        exit_code = app(command, standalone_mode=False)
        assert not exit_code, command
    if source:
        files = [sys.modules[name].__file__ for name in _trimtabs_modules()]
        assert all(Path(file).is_relative_to(source) for file in files if file), files
