import psutil
import pytest
from support.problems import problem
from support.servers import Server, eventually, running_python

from lossd.client import connect

BUSY_CLIENT = """
    from support.problems import problem
    from lossd.client import connect

    client, (logits, target) = connect(sys.argv[1]), problem(2000, 1000)
    held = client.cross_entropy(logits, target)
    for _ in range(200):
        futures = [client.futures.cross_entropy(logits, target) for _ in range(3)]
        print("in flight", flush=True)
        [future.result() for future in futures]
"""


@pytest.mark.parametrize("unix", [False, True], ids=["tcp", "unix"])
def test_memory_descriptors_and_regions_level_off(unix):
    problems = [problem(*shape) for shape in [(1, 2), (32, 100), (64, 1000), (500, 1000), (2000, 1000)]]

    def wear():
        with running_python(BUSY_CLIENT, server.address) as doomed:
            for _ in range(8):
                with connect(server.address) as client:
                    futures = [client.futures.cross_entropy(*each) for each in problems * 2]
                    for future in futures[:5]:  # and the rest are abandoned
                        future.result()
            assert doomed.stdout.readline()
        server.wait_until_idle()
        eventually(lambda: server.metric("lossd_shared_regions") == 0)

    with Server(unix=unix) as server:
        process = psutil.Process(server.process.pid)
        wear()
        descriptors, memory = process.num_fds(), process.memory_info().rss
        for _ in range(4):  # which send 800 MB
            wear()
        eventually(lambda: process.num_fds() <= descriptors)
        eventually(lambda: process.memory_info().rss < memory + 100 * 2**20)
        assert server.metric("lossd_requests_total", code="INTERNAL") == 0
