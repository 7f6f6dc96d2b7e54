"""Where the home is. This needs no other part of trimtab, so that the command line can name it in any message."""

import os
from pathlib import Path


def home_folder() -> Path:
    return Path(os.environ.get("TRIMTAB_HOME") or "~/.trimtab").expanduser().resolve()
