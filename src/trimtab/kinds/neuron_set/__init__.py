"""Neuron sets: the fewest neurons that carry a persona."""
