"""Concept injection: whether a model can report a concept that was added to its activations."""
