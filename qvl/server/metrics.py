"""The Prometheus metrics that `/metrics` reports."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from qvl.engine.engine import Engine
from qvl.outputs.result import Result

_BUCKET_SECONDS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300, 600)


class Metrics:
    """One server's Prometheus registry. It is also the collector for the engine's own statistics."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter("qvl_requests", "Requests for answers", ["route", "status"], registry=registry)
        self._cached = Counter("qvl_cached_tokens", "Prompt tokens found in the prefix cache", registry=registry)
        self._first_token = Histogram(
            "qvl_first_token_seconds",
            "Time to first token, from the request's arrival",
            buckets=_BUCKET_SECONDS,
            registry=registry,
        )

    def record(self, result: Result, first_token_seconds: float) -> None:
        """Record a finished answer's prefix cache hits and its time to first token (TTFT)."""
        self._cached.inc(result.usage.cached_tokens)
        self._first_token.observe(first_token_seconds)

    def collect(self) -> Iterator[Metric]:
        """Yield the engine's current counters and gauges. The registry calls this at every scrape."""
        stats = self._engine.stats()
        yield CounterMetricFamily(
            "qvl_encoded_views", "Pictures, or tiles of them, that were encoded", stats.encoded_views
        )
        yield CounterMetricFamily("qvl_prefilled_tokens", "Prompt tokens that were prefilled", stats.prefilled_tokens)
        yield CounterMetricFamily("qvl_decoded_tokens", "Answer tokens that were decoded", stats.decoded_tokens)
        yield GaugeMetricFamily("qvl_running_answers", "Answers in prefill or decode", stats.running)
        yield GaugeMetricFamily("qvl_waiting_answers", "Answers that wait for their turn, or for memory", stats.waiting)
        yield GaugeMetricFamily("qvl_prefix_cache_bytes", "Size of the prefix cache", stats.prefix_cache_bytes)
        yield GaugeMetricFamily("qvl_vision_cache_bytes", "Size of the image embedding cache", stats.vision_cache_bytes)

    def text(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)
