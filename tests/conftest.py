import numpy as np
import pytest
from support.servers import Server

from lossd.client import connect


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the op tests and tests/cuda on a real GPU")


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
