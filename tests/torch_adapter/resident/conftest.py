import secrets

import pytest
from support.tables import tidy_client


@pytest.fixture(params=["unix_server", pytest.param("three_shards", marks=pytest.mark.long)])
def client(request):
    """With a run of the test's own."""
    if request.param == "three_shards" and "calls" in request.fixturenames:
        pytest.skip("it counts the calls of one server")
    with tidy_client(request.getfixturevalue(request.param).address, secrets.token_hex(4)) as client:
        yield client
