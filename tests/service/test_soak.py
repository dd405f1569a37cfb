import math

import psutil
import pytest
from support.problems import assert_identical, assert_solves, problem
from support.servers import Server, eventually, running_python
from support.wire import SERVING, health

from lossd.client import DeadlineExceeded, Overloaded, connect

MEMORY_LIMIT = 16 * 2**20

BUSY_CLIENT = """
    from support.problems import problem
    from lossd.client import connect

    client, (logits, target) = connect(sys.argv[1]), problem(500, 1000)
    held = client.cross_entropy(logits, target)
    for _ in range(200):
        futures = [client.futures.cross_entropy(logits, target) for _ in range(3)]
        print("in flight", flush=True)
        [future.result() for future in futures]
"""


@pytest.mark.parametrize("unix", [False, True], ids=["tcp", "unix"])
def test_under_every_kind_of_wear_answers_are_right_and_resources_level_off(unix):
    shapes = [(1, 2), (32, 100), (64, 1000), (200, 1000), (500, 1000)]
    problems = [problem(*shape, seed) for seed in range(2) for shape in shapes]
    repeats = math.ceil(10 * MEMORY_LIMIT / sum(logits.nbytes for logits, _ in problems))

    def overload():
        """Ten times what the server can hold, of which some calls are cancelled and some have no time."""
        with connect(server.address) as first, connect(server.address) as second:
            calls = []
            for number, (each, answer) in enumerate(repeats * list(zip(problems, answers, strict=True))):
                client, hasty = first if number % 3 else second, number % 7 == 0
                future = client.futures.cross_entropy(*each, timeout=0.001 if hasty else 60)
                if number % 11 or not future.cancel():
                    calls.append((future, answer, hasty))
            assert server.metric("lossd_in_flight_bytes") <= MEMORY_LIMIT
            assert health(server.address) == SERVING
            for future, answer, hasty in calls:
                if not (hasty and isinstance(future.exception(), DeadlineExceeded | Overloaded)):
                    assert_identical(future.result(), answer)

    def wear():
        overload()
        with running_python(BUSY_CLIENT, server.address) as doomed:
            for _ in range(4):
                with connect(server.address) as client:
                    futures = [client.futures.cross_entropy(*each) for each in problems]
                    for future, answer in zip(futures[:5], answers[:5], strict=True):  # and the rest are abandoned
                        assert_identical(future.result(), answer)
            assert doomed.stdout.readline()
        server.wait_until_idle()
        eventually(lambda: server.metric("lossd_shared_regions") == 0)

    with Server("--memory-limit", MEMORY_LIMIT, "--connection-seconds", 0.5, unix=unix) as server:
        with connect(server.address) as client:
            answers = [client.cross_entropy(*each) for each in problems]
        for answer, each in zip(answers, problems, strict=True):
            assert_solves(answer, *each)
        process = psutil.Process(server.process.pid)
        wear()
        descriptors, memory = process.num_fds(), process.memory_info().rss
        for _ in range(3):  # which send more than 500 MB
            wear()
        eventually(lambda: process.num_fds() <= descriptors)
        eventually(lambda: process.memory_info().rss < memory + 64 * 2**20)
        assert server.metric("lossd_refusals_total", reason="overloaded") > 0
        assert server.metric("lossd_requests_total", code="INTERNAL") == 0
        assert "Traceback" not in server.log()
