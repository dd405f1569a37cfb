import tempfile
from pathlib import Path

import pytest
from support.gates import gated, gated_client, gated_servers  # noqa: F401
from support.wire import open_channel, raw_stream

from lossd.protos.lossd_pb2_grpc import LossServiceStub


@pytest.fixture
def channel(tcp_server):
    with open_channel(tcp_server.address) as channel:
        yield channel


@pytest.fixture
def stub(channel):
    return LossServiceStub(channel)


@pytest.fixture
def stream(channel):
    with raw_stream(channel) as stream:
        yield stream


@pytest.fixture
def short_folder():
    """For Unix sockets, whose paths `tmp_path` makes too long."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)
