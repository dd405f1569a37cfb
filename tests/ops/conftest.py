import pytest

from lossd.client import connect


@pytest.fixture(scope="session")
def client(device_server):
    with connect(device_server.address) as client:
        yield client
