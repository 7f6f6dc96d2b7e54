"""Where a result came from, whether it is still what was stored, and what may be freed."""
