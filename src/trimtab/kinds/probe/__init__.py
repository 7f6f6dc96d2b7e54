"""Probes: what can be read from each layer."""
