"""Names with the addresses that a test chooses, for gRPC's resolver and for Python's."""

import contextlib
import socket
import socketserver
import struct
import threading
from unittest import mock

_HEADER, _RECORD = struct.Struct("!2s5H"), struct.Struct("!3HIH4s")
_ANSWER, _NAME_OF_THE_QUESTION, _A, _INTERNET = 0x8580, 0xC00C, 1, 1


@contextlib.contextmanager
def name_server(hosts):
    """Yields the start of a gRPC target that asks it. The list `hosts` may change meanwhile."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            query, listener = self.request
            question = query[_HEADER.size : query.index(0, _HEADER.size) + 5]
            found = list(hosts) if int.from_bytes(question[-4:-2]) == _A else []
            records = [_RECORD.pack(_NAME_OF_THE_QUESTION, _A, _INTERNET, 0, 4, socket.inet_aton(h)) for h in found]
            header = _HEADER.pack(query[:2], _ANSWER, 1, len(found), 0, 0)
            listener.sendto(b"".join([header, question, *records]), self.client_address)

    with socketserver.UDPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"dns://127.0.0.1:{server.server_address[1]}/"
        finally:
            server.shutdown()


@contextlib.contextmanager
def slow_name(name, hosts):
    """Python's look-ups of `name` give `hosts`, but wait while the event that this yields is clear."""

    def getaddrinfo(host, port, *arguments, **options):
        if host != name:
            return original(host, port, *arguments, **options)
        answering.wait(10)
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (each, port)) for each in hosts]

    original, answering = socket.getaddrinfo, threading.Event()
    with mock.patch("socket.getaddrinfo", getaddrinfo):
        try:
            yield answering
        finally:
            answering.set()
