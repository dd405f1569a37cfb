"""A checkpoint's save and load, and the share of their time that its checksums take."""

import statistics
import tempfile
import time

import numpy as np
from harness import alternate, lossd_server, milliseconds, print_heading, print_row
from xxhash import xxh3_64_hexdigest

from lossd.client import Normal, connect
from lossd.server.parameters.checkpoint_files import BLOCK_BYTES

NBYTES = 2**30


def timed(call, *arguments):
    def measure():
        started = time.perf_counter()
        call(*arguments)
        return time.perf_counter() - started

    return measure


def hash_blocks(data):
    """From main memory, which is slower than from the cache in which a load has just put a block."""
    for start in range(0, len(data), BLOCK_BYTES):
        xxh3_64_hexdigest(data[start : start + BLOCK_BYTES].data)


def measure(memory_limit, calls):
    data = np.ones(NBYTES, np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        options = "--state-dir", folder, "--memory-limit", memory_limit
        with lossd_server("unix", options=options) as (address, _), connect(address) as client:
            client.put("table", Normal((NBYTES // 256, 64)))
            client.save("last")
            for work, (call, passes) in calls.items():
                whole, hashing = alternate(timed(getattr(client, call), "last"), timed(hash_blocks, data), rounds=5)
                whole, hashing = statistics.median(whole), passes * statistics.median(hashing)
                print_row(work, milliseconds(whole), milliseconds(hashing), f"{hashing / whole:.0%}")


if __name__ == "__main__":
    print_heading("1 GiB", "Time", "Hashing its bytes alone", "Share")
    measure("3GiB", {"save": ("save", 1), "load": ("load", 1)})
    measure("1.5GiB", {"load in place, which reads twice": ("load", 2)})
