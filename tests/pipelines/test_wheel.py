import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import forks
import planted
import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.not_simulated
def test_the_wheel_holds_every_file_and_runs_outside_the_checkout(tmp_path, weights):
    source = shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "__pycache__", "*.egg-info")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True, capture_output=True
    )
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "installed")
    for folder in ("src/trimtab", "assets", "data_contracts", "pipelines", "resources", "studies"):
        for path in filter(Path.is_file, (source / folder).rglob("*")):
            assert (
                tmp_path / "installed/trimtab" / str(path.relative_to(source)).removeprefix("src/trimtab/")
            ).exists()
    study = planted.write_study(tmp_path, weights, planted.rows(seed=78))
    output = forks.output_of(["run", "--json", study], source=tmp_path / "installed", cwd=tmp_path)
    assert json.loads(output)["verdict"] == "supported"
