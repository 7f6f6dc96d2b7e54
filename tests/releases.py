"""The code of earlier releases, from git's history."""

import shutil
import subprocess
from pathlib import Path

import pytest

RELEASES = {"0.1.0": "5014592", "0.2.0": "793ff3f"}


def source_of(release, folder):
    """The release's package, laid out as it is installed."""
    archive = subprocess.run(["git", "archive", RELEASES[release]], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the repository's history")
    folder.mkdir()
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    for package in ("assets", "data_contracts", "pipelines", "resources", "studies"):
        shutil.move(folder / package, folder / "src/trimtab")
    return folder / "src"
