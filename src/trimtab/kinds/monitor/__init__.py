"""Monitors: a probe that reads every token of a conversation, and raises an alarm."""
