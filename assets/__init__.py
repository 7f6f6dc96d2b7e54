"""Turn any study's graph into Dagster assets and checks, and publish what they make. Nothing here names a kind."""
