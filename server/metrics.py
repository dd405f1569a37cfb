"""Prometheus metrics. Every label's value comes from a fixed set, never from a caller."""

import functools

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from ..protos.errors import InvalidArgument, LossdError, Overloaded, TooLarge

_SECONDS = [
    *[float(f"{digits}e{power}") for power in range(-5, 0) for digits in (5, 7, 10, 15, 20, 30)],
    *[5, 10, 30, 60],
]
_REFUSALS = (InvalidArgument, TooLarge, Overloaded)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, doc: str, buckets: list[float], *labels: str) -> Histogram:
            return Histogram(f"lossd_{name}", doc, labels, buckets=buckets, registry=registry)

        def seconds(name: str, doc: str) -> "functools._lru_cache_wrapper[Histogram]":
            return functools.cache(histogram(f"{name}_seconds", doc, _SECONDS, "op").labels)

        requests = Counter("lossd_requests", "Calls that ended.", ["rpc", "op", "code"], registry=registry)
        # Looking a series up by its labels costs more than updating it.
        self._requests = functools.cache(requests.labels)
        self._total = seconds("request", "From a successful call's header to the last of its reply.")
        self._queue = seconds("queue", "From a successful call's last input byte to the start of its work.")
        self._compute = seconds("compute", "From the start of a successful call's work to its end.")
        self._batch_requests = histogram("batch_requests", "Requests in a batch.", [2**k for k in range(10)])
        self._batch_rows = histogram("batch_rows", "Positions in a batch.", [2**k for k in range(18)])
        self._refusals = Counter(
            "lossd_refusals", "Calls that were turned away.", ["reason"], registry=registry
        )
        for kind in _REFUSALS:
            self._refusals.labels(kind.reason.lower())
        self.in_flight_bytes = Gauge(
            "lossd_in_flight_bytes", "Memory that admitted calls hold.", registry=registry
        )
        self.memory_limit_bytes = Gauge(
            "lossd_memory_limit_bytes", "The most that they may.", registry=registry
        )
        self.shared_regions = Gauge(
            "lossd_shared_regions", "Shared memory regions of clients.", registry=registry
        )

    def count(self, rpc: str, op: str, error: LossdError | None) -> None:
        self._requests(rpc, op, error.code.name if error else "OK").inc()
        if isinstance(error, _REFUSALS):
            self._refusals.labels(error.reason.lower()).inc()

    def time(self, op: str, total: float, queue: float, compute: float) -> None:
        self._total(op).observe(total)
        self._queue(op).observe(queue)
        self._compute(op).observe(compute)

    def batch(self, requests: int, rows: int) -> None:
        self._batch_requests.observe(requests)
        self._batch_rows.observe(rows)
