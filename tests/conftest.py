import numpy as np
import pytest
import torch
from support.emulator import gpu_server
from support.servers import Server
from support.shards import ShardSet

from lossd.client import connect

torch.set_num_threads(1)  # its tensors are small here, and its spinning threads would starve the servers


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the op tests and tests/cuda on a real GPU")


def pytest_generate_tests(metafunc):
    devices = ["gpu"] if metafunc.config.getoption("--gpu") else ["cpu", "emulated"]
    is_of_parameters = metafunc.definition.path.parent.name == "parameters"
    shards = ["shards"] * (is_of_parameters and not metafunc.definition.get_closest_marker("one_server"))
    devices += shards * ("cpu" in devices)
    if "cpu_server" in metafunc.fixturenames:
        metafunc.parametrize("cpu_server", ["one", *shards], indirect=True)
    if "way" in metafunc.fixturenames:  # to the engine
        ways = [(device, "grpc") for device in devices] + [("cpu", "inprocess")] * ("cpu" in devices)
        metafunc.parametrize(("device", "way"), ways, scope="session")
    elif "device" in metafunc.fixturenames:
        metafunc.parametrize("device", devices, scope="session")


@pytest.fixture(scope="session")
def real_gpu(request):
    return request.config.getoption("--gpu")


@pytest.fixture(scope="session")
def tcp_server():
    with Server() as server:
        yield server


@pytest.fixture(scope="session")
def unix_server():
    with Server(unix=True) as server:
        yield server


@pytest.fixture(scope="session")
def three_shards():
    with ShardSet(3) as shards:
        yield shards


@pytest.fixture(scope="session")
def device_server(request, device):
    """A shared server on each back end. The tests of parameters also get three shards, unless marked `one_server`."""
    if device in ("cpu", "shards"):
        yield request.getfixturevalue("tcp_server" if device == "cpu" else "three_shards")
    else:
        with gpu_server(real=device == "gpu") as server:
            yield server


@pytest.fixture
def cpu_server(request):
    """The same, for what no back end has a part in."""
    return request.getfixturevalue("tcp_server" if request.param == "one" else "three_shards")


@pytest.fixture(params=["tcp", "unix"])
def server(request):
    """A shared server with default settings, on each transport."""
    return request.getfixturevalue(f"{request.param}_server")


@pytest.fixture
def client(server):
    with connect(server.address) as client:
        yield client


@pytest.fixture
def rng():
    return np.random.default_rng(0)
