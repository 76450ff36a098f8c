"""Prometheus metrics. With several workers they are summed through PROMETHEUS_MULTIPROC_DIR."""

import os
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest, multiprocess

REGISTRY = CollectorRegistry()
QUERIES = Counter("gmlaas_queries", "Rows answered, retries included.", ["model"], registry=REGISTRY)
REFUSALS = Counter("gmlaas_refusals", "Requests refused.", ["reason"], registry=REGISTRY)
SECONDS = Histogram(
    "gmlaas_request_seconds",
    "Time to answer a prediction request.",
    ["model"],
    buckets=[0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10],
    registry=REGISTRY,
)


def record(model: str, rows: int, seconds: float) -> None:
    queries, latency = _series(model)
    queries.inc(rows)
    latency.observe(seconds)


@cache
def _series(model: str) -> tuple[Counter, Histogram]:
    return QUERIES.labels(model), SECONDS.labels(model)


def render() -> bytes:
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return generate_latest(REGISTRY)
    registry = CollectorRegistry()
    multiprocess.MultiProcessCollector(registry)
    return generate_latest(registry)
