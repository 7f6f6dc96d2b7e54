"""Settings of Python's garbage collector and of the C allocator that make a trimtab command faster.

They affect the whole process, so only the command line applies them. A program that imports trimtab keeps its own.
"""

import atexit
import ctypes
import gc
import platform

# The numbers of two settings of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3


def collect_garbage_rarely() -> None:
    """Make full collections rare, and skip the one at exit. Each walks the libraries' millions of lasting objects."""
    gc.set_threshold(700, 10, 1000)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """Make glibc reuse the memory of large tensors. By default it returns each to the system, and asks for it again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
        libc.mallopt(_MMAP_THRESHOLD, 2**25)
