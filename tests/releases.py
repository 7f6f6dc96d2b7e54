"""The code of earlier releases, from git's history."""

import subprocess

import pytest
from earlier_release import unpacked

RELEASES = {"0.1.0": "5014592", "0.2.0": "793ff3f"}


def source_of(release, folder):
    """The release's package, laid out as it is installed."""
    folder.mkdir()
    try:
        return unpacked(RELEASES[release], folder)
    except subprocess.CalledProcessError:
        pytest.skip("this checkout lacks the repository's history")
