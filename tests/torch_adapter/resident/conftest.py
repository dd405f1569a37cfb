import secrets

import pytest

from lossd.client import connect


@pytest.fixture
def client(unix_server):
    """With a run of the test's own."""
    with connect(unix_server.address, run=secrets.token_hex(4), timeout=60) as client:
        yield client
        for handle in client.list_parameters().values():
            client.delete(handle)
