"""Stages of a monitor: fitting, testing, and scans of transcripts."""
