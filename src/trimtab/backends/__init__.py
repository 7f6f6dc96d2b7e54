"""The ways to run a model: capture activations, score replies and generate text."""
