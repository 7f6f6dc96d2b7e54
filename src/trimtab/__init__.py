"""Find a concept's direction in a language model, steer with it, and get evidence that it is real."""

import os

__version__ = "0.1.0"

# These libraries report their use to their makers unless told otherwise before they are imported.
os.environ.update(
    DAGSTER_DISABLE_TELEMETRY="1",
    GX_ANALYTICS_ENABLED="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    MLFLOW_DISABLE_TELEMETRY="true",
)
