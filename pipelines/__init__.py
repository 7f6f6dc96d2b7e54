"""Dagster definitions and the command line. Both materialize the same assets on the same instance."""
