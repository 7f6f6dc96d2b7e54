"""Time whole bundled studies beside the code of release 0.2.0, from git's history, in one run."""

import argparse
import shutil
import subprocess
import tempfile
from pathlib import Path

from measuring import timed_study

COMMIT = "793ff3f"


def unpacked(commit: str, folder: Path) -> Path:
    """Lay a commit's package out in a folder as it is installed, and give the folder to import it from."""
    archive = subprocess.run(["git", "archive", commit], cwd=Path(__file__).parents[1], capture_output=True, check=True)
    subprocess.run(["tar", "x"], cwd=folder, input=archive.stdout, check=True)
    for package in ("assets", "data_contracts", "pipelines", "resources", "studies"):
        shutil.move(folder / package, folder / "src/trimtab")
    return folder / "src"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", default=["refusal"])
    with tempfile.TemporaryDirectory() as scratch:
        source = unpacked(COMMIT, Path(scratch))
        for study in parser.parse_args().studies:
            before, _ = timed_study(study, PYTHONPATH=str(source))
            now, _ = timed_study(study)
            print(f"{study}: 0.2.0 {before:.0f} s   now {now:.0f} s   {now / before:.2f} times the time")


if __name__ == "__main__":
    main()
