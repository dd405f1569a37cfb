"""Settings that come from outside the program."""

import os
from typing import TypeAlias

File: TypeAlias = str | os.PathLike[str]


def variable(name: str) -> str | None:
    """An environment variable, unless it is blank."""
    return os.environ.get(name, "").strip() or None
