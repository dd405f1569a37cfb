"""What `lossd status` finds out about servers that are shards."""

from collections import Counter
from collections.abc import Mapping

from lossd.protos.shards import Shard

from .reporting import milliseconds
from .samples import Samples
from .status_view import Report


def describe_shards(now: Mapping[str, Samples], gains: Mapping[str, Samples], problems: list[str]) -> list[Report]:
    """In their order. Both mappings are by metrics page, and the gains are those of the last interval."""
    shards = {
        page: Shard(int(samples.total("lossd_shard_index")), count)
        for page, samples in now.items()
        if (count := int(samples.total("lossd_shards"))) > 1
    }
    problems += _faults(Counter(shards.values()))
    return [
        _describe(page, shards[page], now[page], gains.get(page)) for page in sorted(shards, key=shards.__getitem__)
    ]


def _faults(found: Counter[Shard]) -> list[str]:
    if len(counts := sorted({shard.count for shard in found})) > 1:
        return [f"the shards disagree on how many they are: {' or '.join(map(str, counts))}."]
    return [
        f"{found[shard]} of these servers are shard {shard}."
        if found[shard]
        else f"none of these servers is shard {shard}."
        for count in counts
        for shard in Shard.all(count)
        if found[shard] != 1
    ]


def _describe(page: str, shard: Shard, samples: Samples, gain: Samples | None) -> Report:
    def rate(counter: str) -> float | None:
        return gain.total(counter) / gain.total("lossd_uptime_seconds") if gain else None

    return {
        "shard": str(shard),
        "metrics": page,
        "rows": int(samples.total("lossd_resident_rows")),
        "resident_bytes": int(samples.total("lossd_resident_bytes")),
        "memory_limit_bytes": int(
            samples.total("lossd_device_memory_limit_bytes") or samples.total("lossd_memory_limit_bytes")
        ),
        "lookups_per_second": rate("lossd_rows_looked_up_total"),
        "cores": rate("process_cpu_seconds_total"),
        "step_p50_ms": gain and milliseconds(gain.quantile(0.5, "lossd_step_seconds")),
    }
