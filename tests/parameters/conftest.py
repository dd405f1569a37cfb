import secrets

import pytest

from lossd.client import connect


@pytest.fixture
def run():
    """A scope of the test's own on the shared servers."""
    return secrets.token_hex(4)


@pytest.fixture
def client(device_server, run):
    with connect(device_server.address, run=run, timeout=60) as client:
        yield client
        for handle in client.list_parameters().values():
            client.delete(handle)
