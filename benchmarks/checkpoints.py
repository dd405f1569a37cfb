"""A checkpoint's save and load, beside a server whose hash function does nothing."""

import contextlib
import functools
import statistics
import tempfile
import time

from harness import alternate, lossd_server, milliseconds, print_heading, print_row

from lossd.client import Normal, connect

NO_HASHING = "import xxhash; xxhash.xxh3_64_hexdigest = lambda data: '0' * 16"


@contextlib.contextmanager
def client_with_a_checkpoint(memory_limit, prelude=""):
    with tempfile.TemporaryDirectory() as folder:
        options = "--state-dir", folder, "--memory-limit", memory_limit
        with lossd_server("unix", options=options, prelude=prelude) as (address, _), connect(address) as client:
            client.put("table", Normal((2**22, 64)))
            client.save("last")
            yield client


def timed(call):
    started = time.perf_counter()
    call("last")
    return time.perf_counter() - started


def compare(work, call, memory_limit):
    with client_with_a_checkpoint(memory_limit) as checked, client_with_a_checkpoint(memory_limit, NO_HASHING) as bare:
        times = alternate(*[functools.partial(timed, getattr(client, call)) for client in (checked, bare)], rounds=15)
    whole, without = map(statistics.median, times)
    print_row(work, milliseconds(whole), milliseconds(without), f"{1 - without / whole:.0%}")


if __name__ == "__main__":
    print_heading("1 GiB", "Time", "Without checksums", "Their share")
    compare("save", "save", "3GiB")
    compare("load", "load", "3GiB")
    compare("load in place, which reads twice", "load", "1.5GiB")
