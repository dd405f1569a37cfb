import pytest
from support.emulator import gpu_server

from lossd.client import connect


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        devices = ["gpu"] if metafunc.config.getoption("--gpu") else ["cpu", "emulated"]
        metafunc.parametrize("device", devices, scope="session")


@pytest.fixture(scope="session")
def device_server(request, device):
    if device == "cpu":
        yield request.getfixturevalue("tcp_server")
    else:
        with gpu_server(real=device == "gpu") as server:
            yield server


@pytest.fixture(scope="session")
def client(device_server):
    with connect(device_server.address) as client:
        yield client
