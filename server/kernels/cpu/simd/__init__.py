"""Vector types and their arithmetic, for Numba."""
