import pickle
import signal
import socket
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.gates import GatedServer, on_both_transports
from support.problems import LARGE, SMALL, assert_solves, assert_works, problem
from support.servers import Server, eventually, free_address, run_python, running_python

from lossd.client import Cancelled, InvalidArgument, Unavailable, connect


def test_importing_the_client_loads_no_numba_cupy_torch_or_server():
    loaded = run_python("import lossd.client; print(*sys.modules)").split()
    assert "lossd.client" in loaded
    assert not {"numba", "llvmlite", "cupy", "torch", "lossd.server"} & set(loaded)


@pytest.mark.parametrize(
    "address",
    ["", "  ", 50051, "50051", "localhost", "127.0.0.1:99999", "grpc://127.0.0.1:50051", "/tmp/socket", "unix:"],
)
def test_what_is_no_address_is_refused(address):
    with pytest.raises(InvalidArgument, match="HOST:PORT or unix:PATH"):
        connect(address)


@pytest.mark.parametrize("transport", ["tcp", "unix"])
def test_a_server_that_is_not_there_is_unavailable(transport):
    with tempfile.TemporaryDirectory() as folder:
        address = free_address() if transport == "tcp" else f"unix:{folder}/socket"
        with connect(address) as client:
            futures = [client.futures.list_ops(), client.futures.cross_entropy(*problem(*LARGE))]
            with pytest.raises(Unavailable, match=f"^cannot reach lossd at {address}"):
                client.list_ops()
            for future in futures:
                with pytest.raises(Unavailable, match=f"^cannot reach lossd at {address}"):
                    future.result(10)


def test_the_metrics_port_is_told_from_the_servers(tcp_server):
    with connect(tcp_server.metrics_address, patience=0) as client, pytest.raises(Unavailable, match="the metrics"):
        client.list_ops()


def test_a_client_shows_its_address_and_cannot_be_pickled(client):
    assert client.address in repr(client)
    with pytest.raises(TypeError, match="Pass its address"):
        pickle.dumps(client)


def test_the_sdk_ignores_a_proxy(tcp_server):
    script = """
        from support.problems import assert_works
        from lossd.client import connect

        assert_works(connect(sys.argv[1], timeout=20))
    """
    with socket.create_server(("127.0.0.1", 0)) as mute_proxy:
        proxies = dict.fromkeys(
            ["http_proxy", "https_proxy", "grpc_proxy"], f"http://127.0.0.1:{mute_proxy.getsockname()[1]}"
        )
        run_python(script, tcp_server.address, env=proxies | {"no_proxy": "", "no_grpc_proxy": ""})


@on_both_transports
def test_closing_cancels_the_calls_in_flight_and_refuses_new_ones(gated, gated_client):
    with gated.busy():
        futures = [gated.queue(gated_client.futures.cross_entropy, *problem(*shape)) for shape in (SMALL, LARGE)]
        gated_client.close()
        gated_client.close()
        futures += [gated_client.futures.list_ops(), gated_client.futures.cross_entropy(*problem(*SMALL))]
        assert [type(future.exception(30)) for future in futures] == [Cancelled] * 4
    with pytest.raises(Cancelled, match="closed"):
        gated_client.cross_entropy(*problem(*SMALL))


def test_threads_that_are_calling_while_the_client_closes_see_only_cancelled(server):
    small, large = problem(*SMALL), problem(*LARGE)

    def call_until_closed(client, started, call):
        call(client)
        started.wait(60)
        while True:
            call(client)

    calls = [
        lambda client: client.cross_entropy(*small),
        lambda client: client.cross_entropy(*large),
        lambda client: client.infer_shape("log_softmax", input=[[0] * 100] * 100),
        lambda client: client.futures.infer_shape("log_softmax", input=[[0] * 100] * 100).result(),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        for attempt in range(20):
            with connect(server.address) as client:
                started = threading.Barrier(len(calls) + 1)
                callers = [pool.submit(call_until_closed, client, started, call) for call in calls]
                started.wait(60)
                time.sleep(attempt / 4000)
            for caller in callers:
                with pytest.raises(Cancelled):
                    caller.result(60)


def test_a_client_that_is_closed_or_dropped_leaves_no_threads_or_descriptors(server):
    script = """
        import gc, threading, psutil
        from support.problems import LARGE, assert_works
        from support.servers import eventually
        from lossd.client import connect

        def use(times):
            for index in range(times):
                client = connect(sys.argv[1])
                assert_works(client)
                client.futures.list_ops().result()
                if index % 2:  # an open client keeps its large buffers for some seconds
                    assert_works(client, LARGE)
                    client.close()

        use(1)
        descriptors = psutil.Process().num_fds()
        use(10)
        eventually(lambda: gc.collect() >= 0 and threading.active_count() <= 2)
        eventually(lambda: psutil.Process().num_fds() <= descriptors)
    """
    run_python(script, server.address)


def test_calls_go_on_while_the_client_replaces_its_streams(client):
    ends = time.monotonic() + 1.3
    while time.monotonic() < ends:
        assert_works(client)
        assert_works(client, LARGE)


@pytest.mark.parametrize("unix", [False, True], ids=["tcp", "unix"])
def test_a_client_outlives_a_restart_of_its_server(unix):
    many_rows, labels = problem(40_000, 2), np.arange(500)
    with GatedServer(unix=unix) as first, connect(first.address) as client, ThreadPoolExecutor() as pool:
        held = client.cross_entropy(*problem(*LARGE))
        assert_works(client, LARGE)
        hot = client.forward(
            "one_hot", input=labels, num_classes=1000
        ).output  # its room is offered unasked from now on
        first.wait_until_idle()  # since `queue` waits for the bytes in flight to rise
        first.shut()
        small, large = [first.queue(client.futures.cross_entropy, *problem(*shape)) for shape in (SMALL, LARGE)]
        blocking = first.queue(pool.submit, assert_works, client, LARGE, 2)
        first.process.kill()
        first.exit_status()
        unary = client.futures.list_ops()
        with Server("--listen", first.address) as second:
            assert_solves(small.result(), *problem(*SMALL))
            assert "cross_entropy" in unary.result()
            assert (client.forward("one_hot", input=labels[::-1], num_classes=1000).output == hot[::-1]).all()
            blocking.result()
            if unix:  # its only copy of the logits was in shared memory, where the server writes its results
                assert isinstance(large.exception(), Unavailable)
            else:
                assert_solves(large.result(), *problem(*LARGE))
            assert client.cross_entropy(*many_rows, reduction="none").loss.shape == (40_000,)
            assert_works(client, LARGE, seed=1)
            assert bool(second.metric("lossd_shared_regions")) == unix
    assert_solves(held, *problem(*LARGE))


@on_both_transports
def test_ctrl_c_interrupts_a_call_and_the_client_goes_on(gated):
    script = """
        from support.problems import LARGE, assert_works
        from lossd.client import connect
        import signal

        signal.signal(signal.SIGINT, signal.default_int_handler)
        client = connect(sys.argv[1])
        try:
            assert_works(client, LARGE)
        except KeyboardInterrupt:
            print("interrupted", flush=True)
        assert_works(client, LARGE, seed=1)
    """
    gated.shut()
    with running_python(script, gated.address) as process:
        eventually(gated.batches)
        process.send_signal(signal.SIGINT)
        assert process.stdout.readline() == "interrupted\n"
        gated.open()
        assert process.wait(60) == 0, process.stderr.read()


@on_both_transports
def test_a_script_ends_cleanly_with_calls_in_flight_and_its_client_open(gated):
    script = """
        from support.problems import LARGE, SMALL, problem
        from lossd.client import connect

        client = connect(sys.argv[1])
        futures = [client.futures.cross_entropy(*problem(*shape)) for shape in [SMALL, LARGE] * 5]
        client.list_ops()
    """
    with gated.busy():
        run_python(script, gated.address)
