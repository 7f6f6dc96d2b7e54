"""A training curve, which is kept beside each trained adapter."""

CURVE = "curve.parquet"

Curve = list[dict[str, float]]
"""For each step that has been taken, its figures by name."""
