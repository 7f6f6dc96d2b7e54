"""Neuron sweeps: the words that each neuron brings out when it is pushed."""
