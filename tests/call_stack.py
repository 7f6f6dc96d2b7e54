"""Room for deep calls, such as those of Dagster and transformers within pytest.

CPython keeps a thread's frames in blocks of 16 KiB. It asks the system for a block whenever a call does not fit in the
last one, and gives it back when that call returns. So a loop that runs at the end of a block pays for two system calls
and a page fault at every call that it makes.
"""

SLOTS = 2**15
"""A frame with this many slots is just over 256 KiB. It gets a block of 512 KiB, and later frames share the rest."""


def call_with_room(function, *args, **kwargs):
    """Run a function, and all that it calls, in one large block of the stack."""
    return function(*args, **kwargs)


call_with_room.__code__ = call_with_room.__code__.replace(co_stacksize=SLOTS)
