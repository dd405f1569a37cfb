"""Reads servers' metrics pages, and does the arithmetic that Prometheus would."""

import http.client
import itertools
import math
import urllib.request
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from prometheus_client.parser import text_string_to_metric_families

from lossd.protos.addresses import host_and_port
from lossd.protos.lookup import servers_behind

_TIMEOUT_SECONDS = 5.0
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class NoMetrics(Exception):
    """A metrics page cannot be read."""

    def __init__(self, address: str, reason: object) -> None:
        super().__init__(f"cannot read metrics from {address}: {reason}. Give their address with --metrics.")


@dataclass(frozen=True)
class Samples:
    """Values by their name and labels. Methods that take labels add up the samples that have them."""

    values: dict[tuple[str, frozenset[tuple[str, str]]], float]

    @classmethod
    def scrape(cls, address: str) -> Self:
        try:
            with _DIRECT.open(f"http://{address}/metrics", timeout=_TIMEOUT_SECONDS) as page:
                families = list(text_string_to_metric_families(page.read().decode()))
        except OSError as error:
            raise NoMetrics(address, getattr(error, "reason", error)) from None
        except (http.client.HTTPException, ValueError):
            families = []
        found = cls({(s.name, frozenset(s.labels.items())): s.value for each in families for s in each.samples})
        if not found.total("lossd_info"):
            raise NoMetrics(address, "what answers there is not lossd's metrics page")
        return found

    @classmethod
    def together(cls, servers: Iterable[Self]) -> Self:
        values: Counter[tuple[str, frozenset[tuple[str, str]]]] = Counter()
        for server in servers:
            values.update(server.values)
        return cls(dict(values))

    def since(self, earlier: Self) -> Self:
        """What one server's counters and histograms have gained. A restart sets them to 0."""
        if self.total("lossd_uptime_seconds") < earlier.total("lossd_uptime_seconds"):
            return self
        return type(self)({key: value - earlier.values.get(key, 0) for key, value in self.values.items()})

    def select(self, name: str, **labels: str) -> Iterator[tuple[dict[str, str], float]]:
        for (found, its_labels), value in self.values.items():
            if found == name and its_labels.issuperset(labels.items()):
                yield dict(its_labels), value

    def total(self, name: str, **labels: str) -> float:
        return sum(value for _, value in self.select(name, **labels))

    def mean(self, histogram: str, **labels: str) -> float | None:
        count = self.total(f"{histogram}_count", **labels)
        return self.total(f"{histogram}_sum", **labels) / count if count else None

    def buckets(self, histogram: str, **labels: str) -> list[tuple[float, float, float]]:
        """The lower bound, upper bound and count of each bucket that is not empty."""
        up_to = {0.0: 0.0}
        for found, value in self.select(f"{histogram}_bucket", **labels):
            up_to[float(found["le"])] = up_to.get(float(found["le"]), 0) + value
        steps = itertools.pairwise(sorted(up_to))
        return [(low, high, up_to[high] - up_to[low]) for low, high in steps if up_to[high] > up_to[low]]

    def quantile(self, share: float, histogram: str, **labels: str) -> float | None:
        """Interpolated within its bucket, as Prometheus's histogram_quantile does."""
        rank = share * self.total(f"{histogram}_count", **labels)
        for low, high, count in self.buckets(histogram, **labels):
            if rank <= count:
                return low if math.isinf(high) else low + (high - low) * rank / count
            rank -= count
        return None


def replicas_behind(address: str) -> list[str]:
    """Each address that a name has, so that one reading and the next come from the same server."""
    if not (parts := host_and_port(address)):
        raise NoMetrics(address, "it is not HOST:PORT")
    try:
        return servers_behind(*parts)
    except OSError as error:
        raise NoMetrics(address, error) from None
