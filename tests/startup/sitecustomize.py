"""Makes Python collect garbage less often, in the tests' own process and in every Python process that they start.

Importing torch, Dagster and MLflow creates millions of lasting objects. With its default settings, the collector walks
them so often that the imports take nearly twice as long. Python runs this file at start-up because conftest.py puts
its folder on PYTHONPATH.
"""

import atexit
import gc

gc.set_threshold(50_000, 20, 1000)
atexit.register(gc.freeze)
