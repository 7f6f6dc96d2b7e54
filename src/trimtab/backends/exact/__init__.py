"""The exact backend, which runs a transformers model's own modules on many sequences and edits at once."""

import os

# On a CPU, torch keeps a compiled kernel for each of its last 1,024 shapes. Prefix trees seldom repeat a shape, so a
# long job would grow by a gigabyte.
for _setting in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(_setting, "128")
