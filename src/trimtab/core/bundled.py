"""Where the bundled studies and their data are."""

from importlib.resources import files
from pathlib import Path

BUNDLED = Path(str(files("trimtab.studies")))
BUNDLED_DATA = BUNDLED / "data"
