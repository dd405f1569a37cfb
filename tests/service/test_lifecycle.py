import contextlib
import os
import signal
import socket
import stat
import time
from pathlib import Path

import platformdirs
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from support.gates import GatedServer
from support.problems import LARGE, SMALL, assert_solves, assert_works, problem
from support.servers import Server, eventually, free_address, http_get
from support.wire import NOT_SERVING, SERVING, health, open_channel, tensor

from lossd.client import Unavailable, connect
from lossd.protos import lossd_pb2 as pb
from lossd.protos.lossd_pb2_grpc import LossServiceStub


def complaint(*flags):
    """What a server says that cannot start."""
    with contextlib.closing(Server(*flags)) as server:
        assert server.process.stdout.readline() == b""
        assert server.exit_status() == 1
        assert "Traceback" not in server.log()
        return server.log()


def test_a_server_is_not_serving_until_it_is_warm_and_early_calls_wait():
    def probes():
        return [http_get(metrics, path)[0] for path in ("/healthz", "/readyz")]

    address, metrics = free_address(), free_address()
    server = GatedServer("--listen", address, "--metrics", metrics, shut=True)
    with contextlib.closing(server), connect(address) as client:
        assert [health(address), health(address, "lossd.v1.LossService")] == [NOT_SERVING] * 2
        assert probes() == [200, 503]
        early = client.futures.cross_entropy(*problem(*SMALL))
        server.open()
        assert_solves(early.result(), *problem(*SMALL))
        assert [health(address), health(address, "lossd.v1.LossService")] == [SERVING] * 2
        assert probes() == [200, 200]


def test_reflection_describes_the_service(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert set(database.get_services()) >= {"lossd.v1.LossService", "grpc.health.v1.Health"}
    file = database.FindFileContainingSymbol("lossd.v1.LossService")
    methods = {method.name for service in file.service for method in service.method}
    assert methods >= {"Forward", "Backward", "CrossEntropy", "InferShape", "ListOps", "Stream"}


def test_a_call_outlasts_five_keepalive_pings(gated):
    logits, target = problem(*SMALL)
    eager = ("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0)
    with open_channel(gated.address, *eager) as channel:
        with gated.busy():
            request = pb.CrossEntropyRequest(logits=tensor(logits), target=tensor(target))
            future = gated.queue(LossServiceStub(channel).CrossEntropy.future, request)
            time.sleep(6)  # gRPC sends one a second at most
        assert future.result().HasField("loss")


@pytest.mark.parametrize(("unix", "number"), [(False, signal.SIGTERM), (True, signal.SIGINT)])
def test_a_signal_lets_the_calls_in_flight_finish_and_exits_with_0(unix, number):
    problems = [problem(*SMALL), problem(*LARGE)]
    with GatedServer(unix=unix) as server, connect(server.address) as client:
        with open_channel(server.address) as channel, server.busy():
            futures = [server.queue(client.futures.cross_entropy, *each) for each in problems]
            states = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), timeout=60)
            assert next(states).status == SERVING
            server.process.send_signal(number)
            assert next(states).status == NOT_SERVING
            assert http_get(server.metrics_address, "/readyz")[0] == 503
        for future, each in zip(futures, problems, strict=True):
            assert_solves(future.result(), *each)
        assert server.exit_status() == 0
        assert "Traceback" not in server.log()
        assert not unix or not list(Path(server.address.removeprefix("unix:")).parent.glob("socket*"))


def test_a_drain_ends_when_its_time_is_up():
    with GatedServer("--drain-seconds", 0.1) as server, connect(server.address) as client:
        server.shut()
        future = client.futures.cross_entropy(*problem(*SMALL))
        eventually(server.batches)
        server.process.terminate()
        assert isinstance(future.exception(), Unavailable)
        server.open()
        assert server.exit_status() == 0
        assert "Traceback" not in server.log()


def test_a_draining_server_leaves_its_successors_sockets_alone():
    with GatedServer(unix=True) as old, connect(old.address) as client:
        old.shut()
        future = client.futures.cross_entropy(*problem(*SMALL))
        eventually(old.batches)
        old.process.terminate()
        eventually(lambda: not Path(old.address.removeprefix("unix:")).exists())
        with Server("--listen", old.address) as new, connect(new.address) as newcomer:
            old.open()
            future.result()
            assert old.exit_status() == 0
            held = newcomer.cross_entropy(*problem(*LARGE))
            assert new.metric("lossd_shared_regions") == 1
            assert_solves(held, *problem(*LARGE))


def test_a_second_server_on_an_address_in_use_says_so_and_harms_nothing(server, client):
    assert f"cannot listen on {server.address}: Address already in use" in complaint("--listen", server.address)
    assert_works(client, LARGE)


def test_a_metrics_port_in_use_is_reported(tcp_server):
    said = complaint("--metrics", tcp_server.metrics_address)
    assert f"{tcp_server.metrics_address}: Address already in use" in said
    assert "--metrics" in said


@pytest.mark.parametrize(
    ("flag", "address", "message"),
    [
        ("--listen", "50051", "is not HOST:PORT"),
        ("--metrics", "two..dots:0", "cannot listen on two..dots:0"),
        ("--metrics", "127.0.0.1:65536", "is not HOST:PORT"),
        ("--listen", "unix:{folder}/missing/socket", "No such file or directory"),
        ("--listen", "unix:{folder}/notes", "is not a socket"),
    ],
)
def test_an_address_that_cannot_be_had_is_reported(short_folder, flag, address, message):
    (short_folder / "notes").write_text("precious")
    assert message in complaint(flag, address.format(folder=short_folder))
    assert (short_folder / "notes").read_text() == "precious"


def test_only_its_user_can_reach_a_servers_sockets(unix_server):
    path = Path(unix_server.address.removeprefix("unix:"))
    assert [stat.S_IMODE(each.stat().st_mode) for each in path.parent.glob("socket*")] == [0o600, 0o600]


def test_a_python_that_was_built_without_memfd_shares_memory_all_the_same():
    as_in_conda = "import fcntl, os; vars(os).pop('memfd_create', None); vars(fcntl).pop('F_ADD_SEALS', None)"
    with Server(unix=True, prelude=as_in_conda) as server, connect(server.address) as client:
        assert_works(client, LARGE)
        assert server.metric("lossd_shared_regions") > 0


def test_the_kernel_cache_is_its_users_alone(tmp_path):
    kernels = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("lossd")  # which spares a compilation
    with Server(env={"XDG_CACHE_HOME": str(tmp_path), "NUMBA_CACHE_DIR": kernels}):
        assert (tmp_path / "lossd").stat().st_mode & 0o777 == 0o700


def test_a_socket_path_may_have_any_characters_and_a_dead_servers_socket_is_replaced(short_folder):
    path = short_folder / "a b%41?#é"
    for name in path, f"{path}.shm":
        with socket.socket(socket.AF_UNIX) as dead:
            dead.bind(str(name))
    with Server("--listen", f"unix://{path}") as server, connect(f"UNIX:{path}") as client:
        held = client.cross_entropy(*problem(*LARGE))
        assert server.metric("lossd_shared_regions") == 1
        assert_solves(held, *problem(*LARGE))


@pytest.mark.parametrize("obstacle", ["the path is too long", "a file is in the way"])
def test_a_server_that_cannot_offer_shared_memory_says_so_and_serves_without(short_folder, obstacle):
    path = Path(f"{short_folder}/".ljust(106, "x")) if "long" in obstacle else short_folder / "data"
    (short_folder / "data.shm").write_text("precious")
    with Server("--listen", f"unix:{path}") as server, connect(server.address) as client:
        assert_works(client, LARGE)
        assert "no shared memory" in server.log()
    assert (short_folder / "data.shm").read_text() == "precious"
