"""Where compiled kernels are kept between starts. The back ends manage without."""

import functools
import logging
import os
from pathlib import Path

import platformdirs

_log = logging.getLogger(__name__)

WITHOUT_A_HOME = Path(os.devnull, "no-home-folder")  # which nobody can write


def cache_folder(name: str = "", *, variable: str = "") -> Path:
    """The folder that the environment variable names, or else `name` in lossd's own."""
    try:
        return Path(os.environ.get(variable) or platformdirs.user_cache_path("lossd") / name).expanduser()
    except RuntimeError:
        return WITHOUT_A_HOME


def warn_uncached(folder: Path, error: Exception) -> None:
    _warn_once(folder, getattr(error, "strerror", None) or str(error))


@functools.cache
def _warn_once(folder: Path, cause: str) -> None:
    _log.warning("compiling kernels without a cache, since %s cannot be written: %s", folder, cause)
