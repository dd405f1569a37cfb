import contextlib
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.dns import name_server, slow_name
from support.gates import GatedServer
from support.problems import LARGE, SMALL, assert_solves, assert_works, problem
from support.servers import Server, eventually, free_address, run_python
from support.wire import NOT_SERVING, health

from lossd.client import InvalidArgument, Unavailable, connect


@contextlib.contextmanager
def load(client):
    """Threads that check small, large and unary calls. Leaving the block raises any error that they saw."""

    def keep_calling(call):
        while not done.is_set():
            call()

    calls = [
        lambda: assert_works(client),
        lambda: assert_works(client, LARGE),
        lambda: client.infer_shape("log_softmax", input=[0.0]),
        lambda: client.futures.infer_shape("log_softmax", input=[0.0]).result(),
    ]
    done = threading.Event()
    with ThreadPoolExecutor(len(calls)) as pool:
        callers = [pool.submit(keep_calling, call) for call in calls]
        try:
            yield
        finally:
            done.set()
    for caller in callers:
        caller.result()


def served(server):
    return server.metric("lossd_requests_total", rpc="CrossEntropy", code="OK")


def wait_for_traffic(server):
    before = served(server)
    eventually(lambda: served(server) > before)


def test_replicas_share_the_load_and_no_caller_notices_when_they_end(tcp_server):
    with contextlib.ExitStack() as stack:
        starting = [stack.enter_context(contextlib.closing(Server())) for _ in range(2)]
        replicas = [tcp_server, *[server.__enter__() for server in starting]]
        _, terminated, killed = replicas
        addresses = [tcp_server.address.replace("127.0.0.1", "localhost"), terminated.address, killed.address]
        with connect(addresses, timeout=60) as client, load(client):
            for replica in replicas:
                wait_for_traffic(replica)
            unary = [replica.metric("lossd_requests_total", rpc="InferShape") for replica in (terminated, killed)]
            assert min(unary) > max(unary) / 2

            wait_for_traffic(terminated)
            terminated.process.terminate()
            assert terminated.exit_status() == 0
            wait_for_traffic(killed)
            killed.process.kill()
            wait_for_traffic(tcp_server)
        assert "Traceback" not in terminated.log()


def test_a_replica_added_behind_a_name_gets_traffic():
    hosts, flags = ["127.0.0.1"], ["--connection-seconds", 0.5]
    with Server(*flags) as first, name_server(hosts) as resolver:
        port = first.address.rpartition(":")[2]
        with connect(f"{resolver}replicas.test:{port}") as client, load(client):
            wait_for_traffic(first)
            with Server("--listen", f"127.0.0.2:{port}", *flags) as second:
                assert served(second) == 0
                hosts.append("127.0.0.2")
                wait_for_traffic(second)
                wait_for_traffic(first)


def test_a_replica_that_is_down_or_warming_up_gets_no_calls(tcp_server):
    cold = free_address()
    with contextlib.closing(GatedServer("--listen", cold, shut=True)) as server:
        assert health(cold) == NOT_SERVING
        with connect(cold) as warming_up, connect(tcp_server.address) as ready:
            assert (warming_up.is_serving(), ready.futures.is_serving().result()) == (False, True)
        with connect(f"{cold}, {free_address()}, {tcp_server.address}", timeout=10) as client:
            for _ in range(6):
                client.list_ops()
                assert_works(client)
        with connect([cold, cold], patience=0.1) as client:
            early = client.futures.cross_entropy(*problem(*SMALL))
            with pytest.raises(Unavailable, match=r"after trying for 0\.5 s"):
                client.list_ops(timeout=0.5)
            server.open()
            assert_solves(early.result(), *problem(*SMALL))


def test_a_replica_that_falls_silent_is_noticed_and_its_calls_go_to_another(gated):
    address = free_address()
    with connect([gated.address, address], timeout=60) as client:
        gated.shut()
        stranded = gated.queue(client.futures.cross_entropy, *problem(*LARGE))
        gated.process.send_signal(signal.SIGSTOP)
        try:
            with Server("--listen", address):
                assert_solves(stranded.result(), *problem(*LARGE))
        finally:
            gated.process.send_signal(signal.SIGCONT)


def test_a_call_gives_up_at_its_deadline_or_at_the_end_of_its_patience():
    nobody = [free_address(), free_address()]
    with connect(nobody, patience=60, timeout=0.2) as client:
        for call in client.list_ops, lambda: client.cross_entropy(*problem(*SMALL)):
            with pytest.raises(Unavailable, match=rf"after trying for 0\.2 s, cannot reach lossd at {nobody[0]},"):
                call()
    with connect(nobody, patience=0.1) as client, pytest.raises(Unavailable, match=r"^cannot reach"):
        client.cross_entropy(*problem(*SMALL))


def test_a_name_that_resolves_slowly_holds_up_no_other_replica(tcp_server):
    began = time.monotonic()
    with slow_name("slow.test", []), connect(["slow.test:1", tcp_server.address]) as client:
        assert_works(client)
    assert time.monotonic() - began < 5


def test_a_call_waits_for_a_slow_name_until_its_deadline_whatever_its_patience(tcp_server):
    addresses = [tcp_server.address.replace("127.0.0.1", "slow.test"), free_address()]
    with slow_name("slow.test", ["127.0.0.1"]) as answering, connect(addresses, patience=0) as client:
        patient = client.futures.list_ops()
        with pytest.raises(Unavailable, match=r"after trying for 0\.3 s"):
            client.list_ops(timeout=0.3)
        answering.set()
        assert patient.result(30)


def test_training_is_refused_once_a_name_has_gained_an_address(tcp_server, monkeypatch):
    def is_refused():
        try:
            client.delete("nothing")
        except InvalidArgument as error:
            return "127.0.0.2" in str(error)
        return False

    monkeypatch.setattr(
        "lossd.client._transports.grpc.route.is_local", lambda address: False
    )  # so localhost is a name like any other
    name, hosts = tcp_server.address.replace("127.0.0.1", "localhost"), ["127.0.0.1"]
    with slow_name("localhost", hosts) as answering, connect(name) as client:
        answering.set()
        assert not is_refused()
        hosts.append("127.0.0.2")
        eventually(is_refused, 15)


def test_a_client_that_trains_stays_with_its_server_before_it_hears_of_another(tcp_server, monkeypatch):
    """gRPC's resolver knows of a second server at once, and the client's own never does."""
    port = tcp_server.address.rpartition(":")[2]
    with (
        Server("--listen", f"127.0.0.2:{port}") as other,
        name_server(["127.0.0.1", "127.0.0.2"]) as target,
        slow_name("lossd.test", ["127.0.0.1"]) as answering,
    ):
        answering.set()
        monkeypatch.setattr("lossd.client._transports.grpc.route.grpc_target", lambda address: target + address)
        with connect(f"lossd.test:{port}", run="pinned") as client:
            for _ in range(20):
                client.put("table", [1.0])
                assert client.delete("table")
        assert other.metric("lossd_requests_total") == 0


def test_a_forked_child_uses_its_parents_replicas(tcp_server):
    script = """
        import os
        from support.problems import assert_works
        from lossd.client import connect

        client = connect(timeout=20)
        for _ in range(10):
            assert_works(client)
            if not (child := os.fork()):
                assert_works(client)
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
    """
    run_python(script, env={"LOSSD_ADDRESS": f"{tcp_server.address},{free_address()}"})


@pytest.mark.parametrize("addresses", [[], ["127.0.0.1:1", 2], ["127.0.0.1:1", "unix:socket"], "127.0.0.1:1,127.0.0.1"])
def test_what_is_no_list_of_replicas_is_refused(addresses):
    with pytest.raises(InvalidArgument, match="HOST:PORT"):
        connect(addresses)
