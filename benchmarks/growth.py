"""How a call's time and the server's peak memory grow when it has ten times the rows: float32, on a Unix socket."""

import secrets
import sys

import interfaces
import numpy as np
from harness import latency, lossd_server, milliseconds, print_heading, print_row, resident_bytes
from sweep import draw_work
from workloads import WORKLOADS

from lossd.client import connect

BYTES = 32 * 2**20  # which is past the caches already


def measure(name, seed, times):
    """On a fresh server, whose pools hold nothing yet."""
    with lossd_server("unix") as (address, pid), connect(address) as client:
        call = interfaces.sdk(client, *draw_work(client, name, np.random.default_rng(seed), BYTES, "float32", times))
        idle = resident_bytes(pid, "VmRSS")
        for _ in range(2):  # the second is the first that offers room for its results
            call()
        return latency(call), resident_bytes(pid, "VmHWM") - idle


if __name__ == "__main__":
    seed = secrets.randbelow(10**6)
    print(f"\nSeed {seed}", end="")
    print_heading("Work", "Time", "At ten times", "Memory", "At ten times")
    for name in WORKLOADS:
        if any(word in name for word in sys.argv[1:] or [""]):
            (seconds, memory), (more_seconds, more_memory) = (measure(name, seed, times) for times in (1, 10))
            growths = f"{more_seconds / seconds:.1f}×", f"{more_memory / memory:.1f}×"
            print_row(name, milliseconds(seconds), growths[0], f"{memory / 1e6:.0f} MB", growths[1])
