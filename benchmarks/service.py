"""What a server does beside being fast: fairness to small calls, memory for a call, and time to start."""

import statistics
import threading
import time

import numpy as np
from harness import batch, describe, latency, lossd_server, print_heading, print_row, resident_bytes

from lossd.client import connect

LARGE, SMALL = (512, 32000), (32, 10)
SECONDS = 5


def small_beside_large(transport):
    large, small, stop = batch(LARGE), batch(SMALL), threading.Event()
    with lossd_server(transport) as (address, _), connect(address) as client:

        def send_large():
            while not stop.is_set():
                client.cross_entropy(*large)

        client.cross_entropy(*large)
        alone = latency(lambda: client.cross_entropy(*large))
        sender, seconds, ends = threading.Thread(target=send_large), [], time.perf_counter() + SECONDS
        sender.start()
        while (started := time.perf_counter()) < ends:
            client.cross_entropy(*small)
            seconds.append(time.perf_counter() - started)
        stop.set()
        sender.join()
    p99 = np.percentile(seconds, 99)
    print_row(
        f"p99 of {describe(SMALL)} beside {describe(LARGE)} without pause",
        transport,
        f"{1000 * p99:.1f} ms, {p99 / alone:.2f} of a large call alone",
    )


def memory_for_a_call(transport):
    logits, target = batch(LARGE)
    with lossd_server(transport) as (address, pid), connect(address) as client:
        before = resident_bytes(pid, "VmRSS")
        for _ in range(5):
            client.cross_entropy(logits, target)
        grown = resident_bytes(pid, "VmHWM") - before
    share = grown / (2 * logits.nbytes)
    print_row(f"the server's peak memory for {describe(LARGE)}", transport, f"{share:.2f} × (input + output)")


def time_to_start():
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        with lossd_server("tcp"):
            seconds.append(time.perf_counter() - started)
    print_row("from the command to ready, kernels cached", "tcp", f"{statistics.median(seconds):.1f} s")


if __name__ == "__main__":
    print_heading("Measure", "Transport", "Result")
    for measure in small_beside_large, memory_for_a_call:
        for transport in "tcp", "unix":
            measure(transport)
    time_to_start()
