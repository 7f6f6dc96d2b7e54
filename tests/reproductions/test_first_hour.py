"""The tutorial in a fresh clone, and a very large file. Each test prints the figures that docs/speed.md gives."""

import os
import random
import re
import subprocess
import time
from pathlib import Path

import planted
import pytest
from commands import TRIMTAB

pytestmark = pytest.mark.reproduce

ROOT = Path(__file__).parents[2]


def test_the_tutorial_word_for_word(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, clone := tmp_path / "clone"], check=True)
    script = "".join(re.findall(r"```sh\n(.*?)```", (clone / "docs/tutorial.md").read_text(), re.S))
    environment, start = (
        os.environ | {"TRIMTAB_HOME": str(tmp_path / "home"), "HF_HUB_CACHE": str(tmp_path / "hub")},
        time.monotonic(),
    )
    done = subprocess.run(
        ["bash", "-ec", script], cwd=clone, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    print(done.stdout, f"{time.monotonic() - start:.0f} s")
    assert "is now models:/pairs@approved" in done.stdout


def test_a_million_pairs_are_checked(tmp_path, public):
    words, draw = (public / "wikitext2_valid.txt").read_text().split(), random.Random(0)

    def text(length):
        return " ".join(words[(start := draw.randrange(len(words) - length)) : start + length])

    rows = [
        {"prompt": f"{i} {text(14)}", "positive": f"{text(12)} yes", "negative": f"{text(12)} no"} for i in range(10**6)
    ]
    size = planted.write_csv(tmp_path / "pairs.csv", rows).stat().st_size
    (tmp_path / "s.yaml").write_text("model: HuggingFaceTB/SmolLM2-135M-Instruct\ndata: pairs.csv\nsteer: {}")
    timed = ["/usr/bin/time", "--format", "%e s, %M kB", TRIMTAB, "check", tmp_path / "s.yaml"]
    done = subprocess.run(timed, capture_output=True, text=True, check=True)
    print(f"{size / 1e6:.0f} MB:", done.stderr)
    assert sum(map(int, re.search(r"with (\d+) train, (\d+) select and (\d+)", done.stdout).groups())) == 10**6
