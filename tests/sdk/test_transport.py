"""A client on a transport that is not gRPC."""

import ast
from pathlib import Path
from unittest.mock import create_autospec

import numpy as np
import pytest

import lossd.client
from lossd.client import Client, Overloaded, Results, Unavailable
from lossd.client._transports.base import Download, Transport
from lossd.client._transports.retries import Retries
from lossd.protos import lossd_pb2 as pb
from lossd.protos import parameters_pb2 as messages


@pytest.fixture
def transport():
    fake = create_autospec(Transport, instance=True)
    fake.address = "fake"
    return fake


def test_a_client_runs_on_any_transport(transport):
    logits = np.zeros((2, 3))
    transport.compute.return_value = Results({"loss": 1.5})
    with Client(transport, run="r", timeout=7) as client:
        assert (client.address, client.run) == ("fake", "r")
        assert client.cross_entropy(logits, [0, 1]).loss == 1.5
    request, timeout = transport.compute.call_args.args
    assert (pb.CallHeader.FromString(request.header).op, request.trains, timeout) == ("cross_entropy", False, 7)
    assert request.arrays[0] is logits
    transport.close.assert_called_once()


def test_a_future_holds_the_error_that_its_transport_raises(transport):
    transport.submit.side_effect = Overloaded("full")
    assert isinstance(Client(transport).futures.cross_entropy([[0.0]], [0]).exception(), Overloaded)


@pytest.mark.parametrize(("total", "progress", "shown"), [(2**28, True, 1), (2**28, False, 0), (2**20, True, 0)])
def test_only_a_long_transfer_shows_a_bar(transport, monkeypatch, capsys, total, progress, shown):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    download = Download(messages.ParameterInfo(), {"value": np.zeros(1)})
    transport.get.side_effect = lambda request, report, timeout: report(total // 2, total) or download
    Client(transport).get("table", progress=progress)
    assert ("table" in capsys.readouterr().err) == shown
    assert isinstance(transport.get.call_args.args[0], messages.GetRequest)


def test_retries_without_servers_wait_only_for_a_full_engine():
    retries = Retries()
    assert retries.pause_after(Overloaded("full")) > 0
    assert "after trying for 2 s, full" in str(retries.cause_of_delay(2))
    assert retries.pause_after(Unavailable("gone")) is None


def test_only_the_grpc_transport_imports_grpc():
    root = Path(lossd.client.__file__).parent
    for file in set(root.rglob("*.py")) - set(root.glob("_transports/grpc/*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [getattr(node, "module", None) or "", *(each.name for each in node.names)]
                assert not [name for name in names if name in ("grpc", "Route") or name.endswith("_grpc")], file
