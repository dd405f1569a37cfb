"""Shared memory from a server on this host."""

import contextlib
import os
import select
import socket
import threading
import weakref
from pathlib import Path
from typing import Any

from lossd.client._concurrency.forks import Hook, at_fork
from lossd.client._concurrency.timers import later
from lossd.protos import sharing
from lossd.protos.pool import Pool
from lossd.protos.tensors import Array

from .mappings import Region

_PATIENCE_SECONDS = 2.0  # with a server that does not answer; the stream then carries the bytes
_MOST_HEADERS = 1024

_connections: weakref.WeakSet[socket.socket] = weakref.WeakSet()


def _let_go_in_child() -> None:
    """The server frees a session when its socket closes, which a child must not prevent."""
    for connection in _connections:
        connection.close()


at_fork(Hook.SOCKETS, in_child=_let_go_in_child)


class _Connection:
    def __init__(self, path: Path, patience: float) -> None:
        self._lock = threading.Lock()
        self._answer_due = False  # to a request for a region, perhaps one that was given up
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        _connections.add(self._socket)
        self.close = weakref.finalize(self, self._socket.close)
        self._socket.settimeout(patience)
        self._socket.connect(str(path))
        greeting = self._socket.recv(sharing.GREETING.size)
        if len(greeting) != sharing.GREETING.size:
            raise ConnectionResetError
        self.token, self.memory_limit = sharing.GREETING.unpack(greeting)

    def is_open(self) -> bool:
        return self.close.alive and not self._shows(select.POLLHUP)

    def _shows(self, event: int) -> bool:
        """Also true if the socket is closed, at either end."""
        if (descriptor := self._socket.fileno()) < 0:
            return True
        poll = select.poll()
        poll.register(descriptor, event)
        return bool(poll.poll(0))

    def create(self, size: int) -> Region:
        with self._lock:
            try:
                region_id, region = self._ask(size)
            except TimeoutError:  # calls in flight still need the session
                raise
            except BaseException:
                self.close()  # or an answer could be taken for that to the next command
                raise
        if region is None:
            _drop(self._socket, region_id)
            raise OSError("there is no region to be had")
        weakref.finalize(region, _drop, self._socket, region_id).atexit = False
        return region

    def _ask(self, size: int) -> tuple[int, Region | None]:
        if self._answer_due:
            if not self._shows(select.POLLIN):
                raise TimeoutError
            _drop(self._socket, self._read_answer()[0])
        self._socket.settimeout(_PATIENCE_SECONDS)
        self._socket.send(sharing.COMMAND.pack(sharing.CREATE, size))
        self._answer_due = True
        return self._read_answer()

    def _read_answer(self) -> tuple[int, Region | None]:
        packet, descriptors, _, _ = socket.recv_fds(self._socket, sharing.CREATED.size, 1)
        if not packet:
            raise ConnectionResetError
        self._answer_due, region = False, None
        (region_id,) = sharing.CREATED.unpack(packet)
        for descriptor in descriptors:
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)
                region = Region(region_id, descriptor)
        return region_id, region


def _drop(connection: socket.socket, region: int) -> None:
    with contextlib.suppress(OSError):
        connection.send(sharing.COMMAND.pack(sharing.DROP, region))


def _remember(memory: dict[bytes, Any], header: bytes, value: object) -> None:
    if len(memory) >= _MOST_HEADERS:
        memory.clear()
    memory[header] = value


class SharedMemorySession:
    """The regions of one connection to a server's private socket. Raises OSError if there is none."""

    def __init__(self, grpc_socket: Path, seconds_left: float) -> None:
        connection = _Connection(sharing.socket_beside(grpc_socket), min(seconds_left, _PATIENCE_SECONDS))
        self._pool = Pool(connection.create, later, connection.memory_limit)
        self.token: bytes = connection.token
        self.memory_limit: int = connection.memory_limit
        self.is_open, self._disconnect = connection.is_open, connection.close
        # The result regions that the server has asked for with each header. To offer them unasked saves a round trip.
        self.result_sizes: dict[bytes, list[int]] = {}
        self.streamed_inputs: dict[bytes, int] = {}  # which it can start on while the region is being filled
        self._lent: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()  # by region
        self._lenders: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()  # by id of that array

    def remember_result_sizes(self, header: bytes, sizes: list[int]) -> None:
        _remember(self.result_sizes, header, sizes)

    def remember_streamed_input(self, header: bytes, place: int) -> None:
        _remember(self.streamed_inputs, header, place)

    def close(self) -> None:
        self._disconnect()
        self._pool.close()

    def take(self, nbytes: int, *, for_result: bool) -> tuple[Array, Region] | None:
        """A region, or None if the stream must carry the bytes."""
        try:
            lent, region = self._pool.take(nbytes)
            if for_result:
                region.allocate(nbytes)
        except OSError:
            return None
        return lent, region

    def lend(self, nbytes: int) -> Array | None:
        """A region's bytes, for an input that a call then need not copy. The server must not write over it."""
        if (taken := self.take(nbytes, for_result=False)) is None:
            return None
        lent, region = taken
        self._lent[region.id], self._lenders[id(lent)] = lent, region
        return lent

    def holding(self, array: Array) -> tuple[Array, Region] | None:
        """What `take` gave for an array over all the bytes from `lend`."""
        region = self._lenders.get(id(array.base))
        lent = self._lent.get(region.id) if region else None
        return (lent, region) if region and lent is not None and lent is array.base else None
