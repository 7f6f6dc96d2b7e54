"""Each task page in a fresh clone, and a very large file. The tests print the figures that docs/speed.md gives."""

import random
import re
import subprocess
import time

import planted
import pytest
import servers
from commands import TRIMTAB, started
from manual import ROOT, TASKS, blocks

pytestmark = pytest.mark.reproduce

EXPECTED = {
    "tutorial": "is now models:/pairs@approved",
    "monitors": "of 3 transcripts raised an alarm",
    "fine-tunes": "This is a retest",
    "deploy": '"system_fingerprint"',
    "review": "The bundle is signed by ada@example.org, an allowed signer",
}


@pytest.mark.parametrize("page", TASKS, ids=lambda page: page.stem)
def test_a_task_page_word_for_word(tmp_path, page):
    subprocess.run(["git", "clone", "--quiet", ROOT, clone := tmp_path / "clone"], check=True)
    install = blocks("sh", TASKS[:1])[0]  # Every task page begins with the tutorial's install.
    script = "".join(dict.fromkeys([install, *blocks("sh", [page])]))
    script = re.sub(r"\b8000\b", str(servers.free_port()), script)
    environment = {"HF_HUB_CACHE": str(tmp_path / "hub")}
    start = time.monotonic()
    with started(
        "bash", "-ec", script, home=tmp_path / "home", environment=environment, cwd=clone, stdout=subprocess.PIPE
    ) as shell:
        output = shell.communicate(timeout=3600)[0].decode()
    print(output, f"{time.monotonic() - start:.0f} s")
    assert shell.returncode == 0
    assert EXPECTED[page.stem] in output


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
