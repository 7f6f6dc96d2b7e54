"""What a run is bound to: its home folder, the artifact store, the models and the MLflow registry."""
