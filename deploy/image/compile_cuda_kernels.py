"""Fills the cache of kernels for the compute capabilities that are given as arguments. It needs no GPU."""

import sys

import platformdirs
from cupy.cuda import nvrtc

from lossd.server.kernels.cuda import SOURCES, compiler

for architecture in sys.argv[1:]:
    for source in SOURCES:
        compiler.cached_binary(nvrtc, source, architecture)
for path in (platformdirs.user_cache_path("lossd") / "cuda").iterdir():
    path.chmod(0o644)  # for the image's user
