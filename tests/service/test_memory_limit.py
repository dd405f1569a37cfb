"""The server's size as the system sees it, against --memory-limit."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest
from support.servers import Server, eventually
from support.wire import header, open_channel, raw_stream, tensor

from lossd.client import TooLarge, Uniform, connect
from lossd.protos import lossd_pb2 as pb
from lossd.protos.lossd_pb2_grpc import LossServiceStub

LIMIT = 512 * 2**20
LOGITS, TARGET = np.zeros((4000, 8000), np.float32), np.zeros(4000, np.int64)  # a quarter of the limit
TABLE = Uniform((int(0.94 * LIMIT) // 4096, 1024))


def status_bytes(server, field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])


@pytest.fixture(scope="module", params=["tcp", "unix"])
def started(request):
    with Server("--memory-limit", LIMIT, "--threads", 2, unix=request.param == "unix") as server:
        yield server, status_bytes(server, "VmRSS")


@pytest.fixture
def server(started):
    """Fails a test in which the server grows beyond its idle size by more than the limit and 15%."""
    server, idle = started
    Path(f"/proc/{server.process.pid}/clear_refs").write_text("5")  # forgets earlier peaks
    yield server
    with connect(server.address) as client:
        for name in client.list_parameters():
            client.delete(name)
    server.wait_until_idle()
    assert status_bytes(server, "VmHWM") - idle <= 1.15 * LIMIT


def loss_of(client, rows):
    return client.cross_entropy(LOGITS[:rows], TARGET[:rows])


def test_a_table_is_taken_while_four_callers_go_on_with_varying_batches(server, client):
    def keep_calling(index):
        rng, most = np.random.default_rng(index), len(LOGITS)
        with connect(server.address) as caller:
            while not done.is_set():
                try:
                    assert loss_of(caller, rng.integers(1, most)).loss == pytest.approx(np.log(8000))
                    answers[index] += 1
                except TooLarge:
                    most = 100

    answers, done = np.zeros(4, int), threading.Event()
    with ThreadPoolExecutor(4) as threads:
        callers = [threads.submit(keep_calling, index) for index in range(4)]
        try:
            eventually(lambda: answers.min() >= 3)
            client.put("table", TABLE, timeout=60)
            before = answers.copy()
            eventually(lambda: (answers > before).all())
        finally:
            done.set()
    for caller in callers:
        caller.result()


def test_results_that_a_client_holds_make_way_for_a_table_and_stay_valid(client):
    ones = np.ones((1000, 1), np.float32)
    held = [client.forward("pad", input=n * ones, before=[0, 10_000], after=[0, 10_000]).output for n in range(1, 9)]
    client.put("table", TABLE)
    assert [(each[:, 10_000] == n).all() for n, each in enumerate(held, 1)] == [True] * 8


def test_calls_beside_a_table_stay_in_what_is_left_and_a_steady_step_takes_no_fresh_pages(server, client):
    def page_faults():
        return int(Path(f"/proc/{server.process.pid}/stat").read_text().split()[9])

    def step():
        for rows in 2200, 1100:
            loss_of(client, rows)

    client.put("table", Uniform((int(0.6 * LIMIT) // 4096, 1024)))
    with connect(server.address) as another:
        for rows in 4000, 2000, 1000, 500:
            loss_of(client, rows)
            loss_of(another, rows)
    step()
    step()
    before, sizes = page_faults(), []
    for _ in range(3):
        step()
        sizes.append(status_bytes(server, "VmRSS"))
    assert page_faults() - before < LOGITS[:1100].nbytes / 4096
    assert min(sizes) > 0.6 * LIMIT + LOGITS[:3300].nbytes


@pytest.mark.parametrize("started", ["tcp"], indirect=True)
def test_small_parameters_that_were_deleted_make_way_for_a_table(client):
    for index in range(100):
        client.put(f"part {index}", Uniform((1024, 1024)))
    for index in range(100):
        if index % 25 != 24:  # the rest keep the heap from shrinking by itself
            client.delete(f"part {index}")
    client.put("table", TABLE)


@pytest.mark.parametrize("started", ["tcp"], indirect=True)
def test_refused_unary_requests_are_freed(server, client):
    client.put("table", TABLE)
    request = pb.CrossEntropyRequest(logits=tensor(LOGITS[:300]), target=tensor(TARGET[:300]))
    with open_channel(server.address) as channel:
        for _ in range(30):
            with pytest.raises(grpc.RpcError, match="parameters take"):
                LossServiceStub(channel).CrossEntropy(request)


@pytest.mark.parametrize("started", ["tcp"], indirect=True)
def test_a_caller_that_stalls_in_an_upload_does_not_keep_a_table_out(server, client):
    with open_channel(server.address) as channel, raw_stream(channel) as stream:
        stream.send(pb.CallFrame(id=1, header=header(LOGITS.shape, TARGET.shape), data=[b"", b""]))
        eventually(lambda: server.metric("lossd_in_flight_bytes"))
        client.put("table", TABLE, timeout=20)
