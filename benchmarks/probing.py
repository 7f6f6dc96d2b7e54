"""How a whole probe study's time and memory grow with its rows."""

import json
import random
import tempfile
from pathlib import Path

from measuring import SMALL, Measure, instructions, measure

from trimtab.assets.reporting import run_of
from trimtab.resources.home import Home
from trimtab.resources.run_resources import RunResources
from trimtab.study.loading import study_file

ROWS = 300


def study(rows: int) -> Measure:
    draw, words = random.Random(0), " ".join(instructions()).split()
    lines = [
        {"text": " ".join([*draw.choices(words, k=8), ["no", "yes"][i % 2], "now"]), "label": i % 2}
        for i in range(rows)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "rows.json").write_text(json.dumps(lines))
        file = study_file(Path(scratch, "study.yaml"), {"model": SMALL, "data": "rows.json", "probe": {}})
        return measure(lambda: len(run_of(file, RunResources.at(Home(Path(scratch)))).build_all("probe_verdict")))


if __name__ == "__main__":
    _, few, many = study(60), study(ROWS), study(10 * ROWS)  # The first pays for the imports.
    print(f"A probe on {ROWS} rows {few}, on ten times as many {many}: {many.seconds / few.seconds:.1f} times the time")
