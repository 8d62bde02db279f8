"""What `/metrics` tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info, ProcessCollector

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    def __init__(self, facts: dict[str, str]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        Info("edgeproof_model", "What is being served.", registry=registry).info(facts)
        self.requests = Counter("edgeproof_requests", "Responses, by HTTP status.", ["status"], registry=registry)
        self.queued = Gauge("edgeproof_queued_images", "Images that wait for the engine.", registry=registry)
        self.request_seconds = Histogram(
            "edgeproof_request_seconds", "From a POST's headers to its answer.", buckets=_SECONDS, registry=registry
        )
        self.engine_seconds = Histogram(
            "edgeproof_engine_seconds", "The engine's time for a batch.", buckets=_SECONDS, registry=registry
        )
        self.batch_images = Histogram(
            "edgeproof_batch_images", "Images in a batch.", buckets=(1, 2, 4, 8, 16, 32, 64), registry=registry
        )
