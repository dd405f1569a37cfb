import pytest

from lossd.client import connect


@pytest.fixture(scope="session")
def client(tcp_server):
    with connect(tcp_server.address) as client:
        yield client
