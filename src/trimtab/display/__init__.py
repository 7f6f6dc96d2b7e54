"""Figures, charts and spreadsheets, as people read them."""
