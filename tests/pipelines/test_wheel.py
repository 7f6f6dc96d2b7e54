import json
import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import planted

ROOT = Path(__file__).parents[2]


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
    # With -S the editable install's finder is not loaded, so only the wheel's files can serve.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "installed"), *site.getsitepackages()])}
    command = [sys.executable, "-S", "-c", "from trimtab.pipelines.cli import app; app()", "run", "--json"]
    study = planted.write_study(tmp_path, weights, planted.rows(seed=78))
    done = subprocess.run([*command, study], cwd=tmp_path, env=environment, capture_output=True, check=True)
    assert json.loads(done.stdout)["verdict"] == "supported"
