"""The logits of classes that each position has for itself: its target, and then any negatives of its own."""

import numpy as np

from lossd.server.kernels import Backend, DeviceArray, arithmetic_type

from .tiles import DeviceArrays, SavedProducts, Tile, as_factor
from .transform import LogitTransform, norms_from


class CandidateTile(Tile):
    """Of a kernel's `candidates` (rows, count), which index `matrix` and `bias`, with `log_q` and `left_out`.

    The head's rows are read where they lie, and never gathered.
    """

    def __init__(
        self,
        backend: Backend,
        transform: LogitTransform,
        arrays: DeviceArrays,
        saved: SavedProducts | None,
        *,
        adds_rows: bool,
    ) -> None:
        xp, candidates, real = backend.xp, arrays["candidates"], arithmetic_type(arrays["hidden"].dtype)
        rows, count = candidates.shape
        super().__init__(backend, slice(0, count), xp.where(arrays["left_out"][:, 0], -1, 0), rows, real, saved)
        self._matrix, self._candidates, self._norms = arrays["matrix"], candidates, None
        if (transform.cosine and adds_rows) or not (saved and saved.is_filled):
            squares = xp.empty((rows, count), real) if transform.cosine else None
            vectors = as_factor(backend, transform, arrays["hidden"], real)
            backend.gather_dot(source=self._matrix, rows=candidates, vectors=vectors, out=self.logits, squares=squares)
            if squares is not None:
                self._norms = norms_from(xp, squares)
                self.logits /= self._norms
        self.transform(transform, arrays["bias"][candidates] if "bias" in arrays else None, arrays.get("log_q"))
        self.logits, self.is_saved = xp.where(arrays["left_out"], -np.inf, self.logits), False

    def add_rows(self, weights: DeviceArray, out: DeviceArray) -> None:
        xp, (rows, count) = self._backend.xp, weights.shape
        factors = (weights if self._norms is None else weights / self._norms).astype(np.float64).reshape(-1)
        terms = {"rows": self._candidates.reshape(-1), "lengths": xp.full(rows, count, np.int64), "factors": factors}
        self._backend.gather_reduce(source=self._matrix, places=xp.arange(rows), out=out, **terms)
