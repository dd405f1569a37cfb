import secrets

import pytest
from support.proxy import Proxy
from support.tables import tidy_client

from lossd.client import connect


@pytest.fixture
def run():
    """A scope of the test's own on the shared servers."""
    return secrets.token_hex(4)


@pytest.fixture
def client(device_server, run):
    with tidy_client(device_server.address, run) as client:
        yield client


@pytest.fixture
def any_client(request, device, way, run, tmp_path):
    """Of each back end's server, and of an engine in process."""
    if way == "grpc":
        yield request.getfixturevalue("client")
    else:
        with connect("inprocess", run=run, state_dir=tmp_path, timeout=60) as client:
            yield client


@pytest.fixture
def cpu_client(cpu_server, run):
    with tidy_client(cpu_server.address, run) as client:
        yield client


@pytest.fixture
def proxy(tcp_server):
    with Proxy(tcp_server.address) as proxy:
        yield proxy
