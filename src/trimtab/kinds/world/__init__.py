"""Probes of a world state: many labels at each step of a sequence, and edits that change one of them."""
