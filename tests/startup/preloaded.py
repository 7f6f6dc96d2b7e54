"""What the server in forks.py does once, so that the processes which are forked from it need not."""

import gc
from importlib import import_module

from trimtab.core.code_hash import package_hash

MODULES = [
    "dagster",
    "dagster._core.storage.base_storage",
    "great_expectations",
    "matplotlib.backends.backend_svg",
    "matplotlib.figure",
    "mlflow",
    "mlflow.store.model_registry.sqlalchemy_store",
    "mlflow.store.tracking.sqlalchemy_store",
    "scipy.stats",
    "sklearn.linear_model",
    "torch",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
    # A fork that runs an earlier release drops these, so they must change nothing in the libraries.
    "trimtab.export.reloading",
    "trimtab.pipelines.cli",
    "trimtab.pipelines.comparing",
]

for module in MODULES:
    import_module(module)
package_hash("trimtab")  # It parses every module, and remembers the results.
gc.freeze()
