"""Prometheus metrics. Every label's value comes from a fixed set, never from a caller.

prometheus_client's own counters and histograms would cost a small call a tenth of its time, so updates are
plain additions here, and the library formats them when they are scraped.
"""

import bisect
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    InfoMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from lossd.protos.errors import InvalidArgument, LossdError, Overloaded, TooLarge
from lossd.server.version import VERSION

# Maps a metric's name to its description and to the function that reads it.
type Readings = Mapping[str, tuple[str, Callable[[], float]]]

_SECONDS = [float(f"{digits}e{power}") for power in range(-5, 1) for digits in (5, 7, 10, 15, 20, 30)]
_REFUSALS = InvalidArgument, TooLarge, Overloaded
_PHASES = {
    "request": "From a successful call's header to the last of its reply.",
    "queue": "From when a successful call is checked to the start of its work.",
    "compute": "From the start of a successful call's work to its end.",
}


class _Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def add_to(self, family: HistogramMetricFamily, *labels: str) -> HistogramMetricFamily:
        bounds = [*map(floatToGoString, self._bounds), "+Inf"]
        family.add_metric(labels, list(zip(bounds, itertools.accumulate(self._counts), strict=True)), self._sum)
        return family


class Metrics(Collector):
    def __init__(self, gauges: Readings) -> None:
        started = time.monotonic()
        self._gauges = {**gauges, "uptime_seconds": ("Time since the start.", lambda: time.monotonic() - started)}
        self._facts = {"version": VERSION}
        self._counters: Readings = {}
        self._requests: Counter[tuple[str, str, str]] = Counter()
        self._refusals = dict.fromkeys(_REFUSALS, 0)
        self._seconds: dict[str, list[_Histogram]] = defaultdict(lambda: [_Histogram(_SECONDS) for _ in _PHASES])
        self._batch_requests = _Histogram([2**k for k in range(10)])
        self._batch_rows = _Histogram([2**k for k in range(18)])
        self._step_seconds = _Histogram(_SECONDS)
        self.rows_looked_up = self._distinct_rows = 0

    def watch(self, gauges: Readings, counters: Readings) -> None:
        self._gauges, self._counters = {**self._gauges, **gauges}, {**self._counters, **counters}

    def record_device(self, name: str, threads: int) -> None:
        self._facts = {**self._facts, "device": name, "threads": str(threads)}

    def count(self, rpc: str, op: str, error: LossdError | None) -> None:
        """For the event loop only, as is `time`."""
        self._requests[rpc, op, error.code if error else "OK"] += 1
        if isinstance(error, _REFUSALS):
            self._refusals[type(error)] += 1

    def time(self, op: str, request: float, queue: float, compute: float) -> None:
        of_request, of_queue, of_compute = self._seconds[op]
        of_request.observe(request)
        of_queue.observe(queue)
        of_compute.observe(compute)

    def step(self, seconds: float, distinct_rows: int) -> None:
        """For the event loop only."""
        self._step_seconds.observe(seconds)
        self._distinct_rows += distinct_rows

    def batch(self, requests: int, rows: int) -> None:
        """For one thread at a time."""
        self._batch_requests.observe(requests)
        self._batch_rows.observe(rows)

    def collect(self) -> Iterator[Metric]:
        yield InfoMetricFamily("lossd", "The server's version and, once it is ready, what it computes on.", self._facts)
        requests = CounterMetricFamily("lossd_requests", "Calls that ended.", labels=["rpc", "op", "code"])
        for labels, count in dict(self._requests).items():
            requests.add_metric(labels, count)
        yield requests
        refusals = CounterMetricFamily("lossd_refusals", "Calls that were turned away.", labels=["reason"])
        for kind, count in self._refusals.items():
            refusals.add_metric([kind.reason.lower()], count)
        yield refusals
        for index, (phase, doc) in enumerate(_PHASES.items()):
            seconds = HistogramMetricFamily(f"lossd_{phase}_seconds", doc, labels=["op"])
            for op, histograms in dict(self._seconds).items():
                histograms[index].add_to(seconds, op)
            yield seconds
        yield self._batch_requests.add_to(HistogramMetricFamily("lossd_batch_requests", "Requests in a batch."))
        yield self._batch_rows.add_to(HistogramMetricFamily("lossd_batch_rows", "Positions in a batch."))
        yield CounterMetricFamily("lossd_rows_looked_up", "Ids in lookups that succeeded.", self.rows_looked_up)
        yield CounterMetricFamily(
            "lossd_distinct_rows", "Rows with a gradient from lookups, once in each step.", self._distinct_rows
        )
        yield self._step_seconds.add_to(
            HistogramMetricFamily("lossd_step_seconds", "From when all ranks have come to a step until its end.")
        )
        for name, (doc, read) in self._gauges.items():
            yield GaugeMetricFamily(f"lossd_{name}", doc, read())
        for name, (doc, read) in self._counters.items():
            yield CounterMetricFamily(f"lossd_{name}", doc, read())
