"""Intervals, tests and verdicts. They read the long table of scores and nothing else."""
