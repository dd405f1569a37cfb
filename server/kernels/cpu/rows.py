"""What the loops over a table's scattered rows share."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .simd.lanes import Pointer, cast, compiled, inlined, is_double

AHEAD = 20  # rows that are on their way from memory


@inlined
def itemsize_of(elements: Pointer) -> int:
    """A compile-time constant."""
    return 8 if is_double(cast(0, elements)) else 4


def for_usual_widths(loop: Callable[..., None]) -> Any:
    """Compiles `loop(width, elements, ...)` for any width, and again for each usual one of float32 `elements`.

    A constant width unrolls all that is done to a row, so that twice as many rows are in flight at once.
    """
    body = inlined(loop)

    def dispatch(width: int, elements: Pointer, *others: Any) -> None:
        usual = width if itemsize_of(elements) == 4 else 0
        if usual == 16:
            body(np.int64(16), elements, *others)
        elif usual == 32:
            body(np.int64(32), elements, *others)
        elif usual == 64:
            body(np.int64(64), elements, *others)
        elif usual == 128:
            body(np.int64(128), elements, *others)
        else:
            body(width, elements, *others)

    dispatch.__qualname__ = f"{loop.__qualname__}_by_width"  # by which Numba names its symbols
    return compiled(dispatch)
