"""Opens the server's ports, and says why when one cannot be had."""

import contextlib
import errno
import socket
from collections.abc import Iterator
from pathlib import Path

import grpc
from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.registry import Collector

from ..protos.addresses import grpc_target, unix_path
from ..protos.errors import quoted


class StartupError(Exception):
    """The server cannot start, for a reason that its operator can mend."""


@contextlib.contextmanager
def _opening(address: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, UnicodeError) as error:  # the last for a malformed host name
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {address}: {reason}. Choose another address with {flag}.") from None


def _host_and_port(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not host or not port.isdecimal() or int(port) > 65535:
        raise StartupError(f"the address {quoted(address)} is not HOST:PORT, such as 127.0.0.1:50051.")
    return host, int(port)


def listen(server: grpc.aio.Server, address: str) -> str:
    """Returns the address, with the port filled in if it was 0."""
    with _opening(address, "--listen"):
        if path := unix_path(address):
            _check_unused(path)
            server.add_insecure_port(grpc_target(address))
            path.chmod(0o600)
            return f"unix:{path}"
        host, port = _host_and_port(address)
        # gRPC gives no reason for a failure, and is content with one free address among a name's several.
        for family, *_, where in socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM):
            try:
                socket.create_server(where, family=family).close()
            except OSError as error:
                if error.errno in (errno.EADDRINUSE, errno.EACCES):
                    raise
        return f"{host}:{server.add_insecure_port(f'{host}:{port}')}"


def _check_unused(path: Path) -> None:
    """gRPC would replace the socket of a live server as it does a dead one's."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise OSError(errno.EADDRINUSE, "Address already in use")
    if path.exists() and not path.is_socket():
        raise OSError(errno.EEXIST, "it exists and is not a socket")
    path.parent.stat()


@contextlib.contextmanager
def export_metrics(metrics: Collector, address: str) -> Iterator[str]:
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)
    host, port = _host_and_port(address)
    with _opening(address, "--metrics"):
        server, _ = start_http_server(port, host.strip("[]"), registry)
    with server:
        try:
            yield f"{host}:{server.server_port}"
        finally:
            server.shutdown()
