"""Erasure: remove a concept, and test whether the model used it."""
