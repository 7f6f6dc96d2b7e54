"""A server's metrics, for Prometheus. No label holds anything that a client has sent."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

from trimtab.serve.call import Call

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        own: dict[str, Any] = {"namespace": "trimtab", "registry": self.registry}
        self.requests = Counter("requests", "Chat requests, by their finish reason or error code.", ["outcome"], **own)
        self.tokens = Counter("tokens", "The tokens of prompts and of replies.", ["part"], **own)
        self.scored = Counter("scored", "The conversations that the monitor has scored.", **own)
        self.alarms = Counter("alarms", "The conversations on which it has raised an alarm.", **own)
        self.log_failures = Counter("log_failures", "The conversations that could not be written to the log.", **own)
        self.seconds = Histogram("request_seconds", "The time that a whole reply took.", buckets=_SECONDS, **own)
        self.in_flight = Gauge("requests_in_flight", "The requests that are being answered or that wait.", **own)
        self.rows = Gauge("rows_in_use", "The replies that the decoder is writing.", **own)
        self.behind = Gauge("behind_approved", "1 while the approved result is one that cannot be served.", **own)
        self.serving = Info("serving", "The results that are served.", **own)

    def count(self, call: Call, seconds: float) -> None:
        """Add a request that was accepted."""
        self.tokens.labels("prompt").inc(call.prompt_tokens)
        self.tokens.labels("reply").inc(call.reply_tokens)
        self.seconds.observe(seconds)
        if call.reading:
            self.scored.inc()
            self.alarms.inc(call.reading.alarm)
