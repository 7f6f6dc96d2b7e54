"""Lenses: what each layer predicts."""
