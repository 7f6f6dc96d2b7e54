"""What `trimtab ui` does: it serves the overview, Dagster and MLflow, and keeps the links between them current."""
