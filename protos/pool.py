"""Large buffers that are used again, since fresh memory costs several times a copy into it."""

import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .tensors import Array

_IDLE_SECONDS = 5.0
_LEAST_SPARE_BYTES = 256 * 1024**2

type Later = Callable[[float, Callable[[], None]], object]


@dataclass(eq=False)
class Block:
    """Memory that is freed when the block is."""

    memory: Any
    reusable: bool = True


def keep_chunks_on_the_heap() -> None:
    """glibc maps fresh pages for any block larger than all that it has yet freed, and gRPC makes one for each chunk."""
    np.empty(16 * 1024**2, np.uint8)


def private_block(size: int) -> Block:
    return Block(np.empty(size, np.uint8))


class Pool[B: Block]:
    """Lends blocks as arrays of bytes, and takes each back once the array and all its views are gone.

    Sizes are powers of two, which costs address space only: pages that are never touched take no memory.
    """

    def __init__(self, create: Callable[[int], B], later: Later, memory_limit: int = 0) -> None:
        self._create, self._later = create, later
        # Of idle blocks that outlive a request for another size, so that a step with several sizes keeps them all.
        self._spare_bytes = max(_LEAST_SPARE_BYTES, memory_limit // 4)
        self._lock = threading.Lock()
        self._idle: list[tuple[float, B]] = []  # oldest first
        # The garbage collector appends here, from any thread, even one that holds the lock.
        self._returned: deque[tuple[float, B]] = deque()
        self._blocks: weakref.WeakSet[B] = weakref.WeakSet()
        self._sweep_due = self._closed = False

    def take(self, nbytes: int) -> tuple[Array, B]:
        size = 1 << (nbytes - 1).bit_length()
        block = self._reuse(size) or self._create(size)
        with self._lock:
            self._blocks.add(block)
            self._plan_sweep()
        # NumPy makes every view's base the first array that stands on something else than an array.
        lent = np.frombuffer(memoryview(block.memory), np.uint8, nbytes)
        weakref.finalize(lent, self._give_back, block).atexit = False
        return lent, block

    def close(self) -> None:
        """Free the idle blocks now, and those that are lent as they come back."""
        with self._lock:
            self._closed = True
            self._returned.clear()
            self._idle.clear()

    def _give_back(self, block: B) -> None:
        if block.reusable and not self._closed:
            self._returned.append((time.monotonic(), block))

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())

    def _reuse(self, size: int) -> B | None:
        with self._lock:
            self._collect()
            for index in reversed(range(len(self._idle))):
                if len(self._idle[index][1].memory) == size:
                    return self._idle.pop(index)[1]
            while sum(len(block.memory) for _, block in self._idle) > self._spare_bytes:
                del self._idle[0]
        return None

    def _plan_sweep(self) -> None:
        if self._blocks and not self._sweep_due:
            self._sweep_due = True
            self._later(_IDLE_SECONDS / 2, self._sweep)

    def _sweep(self) -> None:
        with self._lock:
            self._collect()
            self._idle = [entry for entry in self._idle if time.monotonic() - entry[0] < _IDLE_SECONDS]
            self._sweep_due = False
            self._plan_sweep()
