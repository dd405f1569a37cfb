import secrets

import pytest
from support.tables import tidy_client


@pytest.fixture
def client(unix_server):
    """With a run of the test's own."""
    with tidy_client(unix_server.address, secrets.token_hex(4)) as client:
        yield client
