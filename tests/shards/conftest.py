import secrets

import pytest
from support.shards import ShardSet
from support.tables import tidy_client


@pytest.fixture
def run():
    return secrets.token_hex(4)


@pytest.fixture
def client(three_shards, run):
    with tidy_client(three_shards.address, run) as client:
        yield client


@pytest.fixture
def single(tcp_server, run):
    """A client of one server, whose answers the shards must give."""
    with tidy_client(tcp_server.address, run) as client:
        yield client


@pytest.fixture(scope="session")
def mortal():
    """Three named shards, which tests may end."""
    with ShardSet(3, "--name", "mortal") as shards:
        yield shards
