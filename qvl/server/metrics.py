"""What `/metrics` reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from qvl.engine.engine import Engine
from qvl.outputs.result import Result

_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)


class Metrics:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter("qvl_requests", "Requests for answers", ["route", "status"], registry=registry)
        self._cached = Counter("qvl_cached_tokens", "Prompt tokens that needed no reading", registry=registry)
        self._first_token = Histogram(
            "qvl_first_token_seconds",
            "From a request's arrival to its first token",
            buckets=_SECONDS,
            registry=registry,
        )

    def record(self, result: Result, first_token_seconds: float) -> None:
        self._cached.inc(result.usage.cached_tokens)
        self._first_token.observe(first_token_seconds)

    def collect(self) -> Iterator[Metric]:
        stats = self._engine.stats()
        yield CounterMetricFamily(
            "qvl_encoded_views", "Pictures, or tiles of them, that were encoded", stats.encoded_views
        )
        yield CounterMetricFamily("qvl_prefilled_tokens", "Prompt tokens that were read", stats.prefilled_tokens)
        yield CounterMetricFamily("qvl_decoded_tokens", "Answers' tokens that were fed back", stats.decoded_tokens)
        yield GaugeMetricFamily("qvl_running_answers", "Answers that are being worked on", stats.running)
        yield GaugeMetricFamily("qvl_waiting_answers", "Answers that wait for their turn, or for memory", stats.waiting)
        yield GaugeMetricFamily("qvl_prefix_cache_bytes", "Held for earlier prompts", stats.prefix_cache_bytes)
        yield GaugeMetricFamily("qvl_vision_cache_bytes", "Held for encoded pictures", stats.vision_cache_bytes)

    def text(self) -> bytes:
        return generate_latest(self._registry)
