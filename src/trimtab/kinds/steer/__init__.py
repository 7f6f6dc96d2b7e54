"""Steering: add, ablate or clamp a direction, and test the edit against placebos."""
