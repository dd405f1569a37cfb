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


@pytest.fixture
def any_client(request, device, way, run, tmp_path):
    """Of each back end's server, and of an engine in process."""
    if way == "grpc":
        yield request.getfixturevalue("client")
    else:
        with connect("inprocess", run=run, state_dir=tmp_path, timeout=60) as client:
            yield client


@pytest.fixture
def cpu_client(tcp_server, run):
    """For what no back end has a part in."""
    with connect(tcp_server.address, run=run, timeout=60) as client:
        yield client
        for handle in client.list_parameters().values():
            client.delete(handle)
