"""A loopback proxy in front of a test's own server, which counts bytes and can lose replies."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, upstream):
        host, _, port = upstream.rpartition(":")
        self._upstream, self._listener = (host, int(port)), socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.upstream, self.bytes = upstream, 0
        self._sockets, self._losing = [], False
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._sockets.append(self._listener)
        self._break_connections()

    @contextlib.contextmanager
    def losing_replies(self):
        """Inside the block the client gets no part of any reply, and after it its connections break."""
        self._losing = True
        yield
        self._losing = False
        self._break_connections()

    def _break_connections(self):
        broken, self._sockets = self._sockets, []
        for each in broken:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.create_connection(self._upstream)
                self._sockets += client, server
                threading.Thread(target=self._pass_requests, args=[client, server], daemon=True).start()
                threading.Thread(target=self._pass_replies, args=[server, client], daemon=True).start()

    def _pass_requests(self, client, server):
        with contextlib.suppress(OSError):
            while data := client.recv(2**16):
                self.bytes += len(data)
                server.sendall(data)

    def _pass_replies(self, server, client):
        """By HTTP/2 frame. Those of stream 0 are the connection's own, without which it would not open."""
        with contextlib.suppress(OSError):
            while len(header := server.recv(9, socket.MSG_WAITALL)) == 9:
                length = int.from_bytes(header[:3])
                frame = header + (server.recv(length, socket.MSG_WAITALL) if length else b"")
                self.bytes += len(frame)
                if not (self._losing and any(header[5:])):
                    client.sendall(frame)
