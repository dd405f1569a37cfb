"""Shared memory for clients on this host: creates regions, hands them over, and finds them for calls."""

import asyncio
import contextlib
import itertools
import logging
import mmap
import os
import resource
import secrets
import socket
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np

from lossd.protos import sharing
from lossd.protos.errors import InvalidArgument, Unavailable
from lossd.protos.tensors import Array, Slot
from lossd.server.memory.pages import PageCache

from . import memfd

_log = logging.getLogger(__name__)

_MOST_FOR_A_CLIENT = 64


class Regions:
    """Every client's regions. A call that uses one keeps it mapped, even after its client has gone."""

    def __init__(self, memory_limit: int, pages: PageCache) -> None:
        self._memory_limit, self._pages = memory_limit, pages
        self._sessions: dict[bytes, dict[int, mmap.mmap]] = {}
        self._ids = itertools.count(1)
        # Each mapping holds a descriptor, and connections need theirs.
        self._most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2

    def count(self) -> int:
        return sum(map(len, list(self._sessions.values())))

    def find(self, token: bytes, region: int, slot: Slot) -> Array:
        if token not in self._sessions:
            raise Unavailable("the call's shared memory session has ended.")
        memory = self._sessions[token].get(region)
        if memory is None or len(memory) < slot.nbytes:
            raise InvalidArgument(f"{slot.name} needs {slot.nbytes} bytes, which region {region} does not have.")
        lent = np.frombuffer(memoryview(memory), np.uint8, slot.nbytes)
        self._pages.track(memory, lent)
        return slot.over(lent)

    @contextlib.asynccontextmanager
    async def serve(self, path: Path) -> AsyncIterator[None]:
        """Shared memory only saves time, so a server that cannot have this socket goes on without it."""
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            try:
                if path.is_socket():
                    path.unlink()
                listener.bind(str(path))
            except OSError as error:
                _log.warning("clients get no shared memory: cannot listen on %s: %s", path, error.strerror or error)
            if not listener.getsockname():
                yield
                return
            path.chmod(0o600)
            bound = path.stat()
            listener.listen()
            listener.setblocking(False)
            accepting = asyncio.create_task(self._accept(listener))
            try:
                yield
            finally:
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(path.stat(), bound):  # a successor may take the path during a drain
                        path.unlink()
                accepting.cancel()
                await asyncio.wait([accepting])

    async def _accept(self, listener: socket.socket) -> None:
        async with asyncio.TaskGroup() as sessions:
            while True:
                try:
                    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # out of descriptors, for now
                    await asyncio.sleep(0.1)
                else:
                    sessions.create_task(self._converse(connection))

    async def _converse(self, connection: socket.socket) -> None:
        """Serve one client until it goes or sends something that is no command."""
        loop, token = asyncio.get_running_loop(), secrets.token_bytes(16)
        regions = self._sessions[token] = {}
        try:
            with connection, contextlib.suppress(OSError):
                connection.send(sharing.GREETING.pack(token, self._memory_limit))
                while len(packet := await loop.sock_recv(connection, 64)) == sharing.COMMAND.size:
                    verb, value = sharing.COMMAND.unpack(packet)
                    if verb == sharing.DROP:
                        regions.pop(value, None)
                    elif verb != sharing.CREATE:
                        break
                    elif not self._hand_over(connection, regions, value):
                        connection.send(sharing.CREATED.pack(0))
                    await asyncio.sleep(0)  # sock_recv does not yield while packets wait
        finally:
            del self._sessions[token]

    def _hand_over(self, connection: socket.socket, regions: dict[int, mmap.mmap], size: int) -> bool:
        # Clients round sizes up, at most to the double.
        if not 0 < size <= 2 * self._memory_limit or len(regions) >= _MOST_FOR_A_CLIENT or self.count() >= self._most:
            return False
        with contextlib.ExitStack() as stack:
            try:
                descriptor = memfd.create_sealed(size)
                stack.callback(os.close, descriptor)
                memory = mmap.mmap(descriptor, size)
            except OSError:  # out of descriptors or memory, which must not end the session and its calls
                return False
            region = next(self._ids)
            regions[region] = memory
            socket.send_fds(connection, [sharing.CREATED.pack(region)], [descriptor])
        return True
