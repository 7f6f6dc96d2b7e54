"""A monitor: probes on every token of a conversation, whose values are pooled into one score that has a threshold."""

from trimtab.methods.monitors.heads import MonitorHeads
from trimtab.methods.monitors.poolings import POOLINGS, Values
from trimtab.methods.monitors.rule import AlarmRule, RunningScore

__all__ = ["POOLINGS", "AlarmRule", "MonitorHeads", "RunningScore", "Values"]
