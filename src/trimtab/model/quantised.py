"""Import the library that runs quantised weights, without letting it fetch code."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any, cast


def import_bitsandbytes() -> None:
    """Import bitsandbytes with the `kernels` package hidden, since on a CPU it would ask the hub for code to run."""
    if "bitsandbytes" in sys.modules or not find_spec("bitsandbytes"):
        return
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # It warns that it found no kernel.
    level = logger.level
    logger.setLevel(logging.ERROR)
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = cast(Any, None)  # Importing a module whose entry is None fails.
    try:
        import_module("bitsandbytes")
    finally:
        logger.setLevel(level)
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
