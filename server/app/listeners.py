"""Opens the server's ports, and says why when one cannot be had."""

import contextlib
import errno
import logging
import os
import socket
import socketserver
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from wsgiref.simple_server import WSGIRequestHandler, make_server
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import grpc
from prometheus_client import CollectorRegistry, ProcessCollector, make_wsgi_app
from prometheus_client.exposition import ThreadingWSGIServer
from prometheus_client.registry import Collector

from lossd.protos.addresses import grpc_target, host_and_port, unix_path
from lossd.protos.errors import quoted
from lossd.server.telemetry.failures import StartupError

_log = logging.getLogger(__name__)

_BOTH_STACKS = "::"  # as gRPC reads it, whatever the system's default


@contextlib.contextmanager
def _opening(address: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, UnicodeError) as error:  # the last for a malformed host name
        reason = getattr(error, "strerror", None) or error
        raise StartupError(f"cannot listen on {address}: {reason}. Choose another address with {flag}.") from None


def _host_and_port(address: str) -> tuple[str, int]:
    if parts := host_and_port(address):
        return parts
    raise StartupError(f"the address {quoted(address)} is not HOST:PORT, such as 127.0.0.1:50051.")


def check_address(address: str) -> None:
    if not unix_path(address):
        _host_and_port(address)


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(server: grpc.aio.Server, address: str, credentials: grpc.ServerCredentials | None) -> str:
    """Returns the address, with the port filled in if it was 0."""
    with _opening(address, "--listen"):
        if path := unix_path(address):
            _check_unused(path)
            umask = os.umask(0o177)  # gRPC listens at once, so a chmod would come too late
            try:
                server.add_insecure_port(grpc_target(address))
            finally:
                os.umask(umask)
            return f"unix:{path}"
        host, port = _host_and_port(address)
        # gRPC gives no reason for a failure, and is content with one free address among a name's several.
        for family, *_, where in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM):
            try:
                socket.create_server(where, family=family).close()
            except OSError as error:
                if error.errno in (errno.EADDRINUSE, errno.EACCES):
                    raise
        address = _joined(host, port)
        port = server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        return _joined(host, port)


def _check_unused(path: Path) -> None:
    """gRPC would replace the socket of a live server as it does a dead one's."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(str(path)) == 0:
            raise OSError(errno.EADDRINUSE, "Address already in use")
    if path.exists() and not path.is_socket():
        raise OSError(errno.EEXIST, "it exists and is not a socket")
    path.parent.stat()


class _QuietHandler(WSGIRequestHandler):
    timeout = 10  # or a connection that sends nothing would keep its thread

    def log_message(self, *arguments: object) -> None:
        pass


def _pages(metrics: Collector, is_ready: Callable[[], bool]) -> WSGIApplication:
    registry = CollectorRegistry()
    registry.register(metrics)
    ProcessCollector(registry=registry)
    export: WSGIApplication = make_wsgi_app(registry)
    probes = {"/healthz": lambda: True, "/readyz": is_ready}

    def answer(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if not (probe := probes.get(request["PATH_INFO"])):
            return export(request, start_response)
        status = "200 OK" if probe() else "503 Service Unavailable"
        start_response(status, [("Content-Type", "text/plain")])
        return [f"{status}\n".encode()]

    return answer


@contextlib.contextmanager
def export_metrics(metrics: Collector, address: str, is_ready: Callable[[], bool]) -> Iterator[str]:
    """Serves the metrics, and /healthz and /readyz for probes that speak no TLS."""
    host, port = _host_and_port(address)
    if host == _BOTH_STACKS and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    with _opening(address, "--metrics"):

        class Server(ThreadingWSGIServer):
            address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]

            def server_bind(self) -> None:
                if host == _BOTH_STACKS:
                    self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
                # Not the base class's, which looks the host's name up, and so waits for a DNS server out of reach.
                socketserver.TCPServer.server_bind(self)
                self.server_name, self.server_port = host, self.socket.getsockname()[1]
                self.setup_environ()

            def handle_error(self, *arguments: object) -> None:
                _log.debug("a request to the metrics port failed", exc_info=True)

        server = make_server(host, port, _pages(metrics, is_ready), Server, _QuietHandler)
    with server:
        threading.Thread(target=server.serve_forever, name="lossd-metrics", daemon=True).start()
        try:
            yield _joined(host, server.server_port)
        finally:
            server.shutdown()
