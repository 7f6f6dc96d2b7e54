"""Typed functions from artifacts to an artifact. Each is cached by what it is given, and needs no Dagster."""
