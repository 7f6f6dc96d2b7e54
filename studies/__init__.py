"""The bundled studies and their model-written data."""
