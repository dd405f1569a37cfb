"""Settings that come from outside the program."""

import os
import sys
from pathlib import Path

from lossd.protos.addresses import absolute_path
from lossd.protos.errors import InvalidArgument, quoted

type File = str | os.PathLike[str]


def variable(name: str) -> str | None:
    """An environment variable, unless it is blank."""
    return os.environ.get(name, "").strip() or None


def callers_gpu() -> int:
    """The one that PyTorch has been set to, or else that of this process's rank on its host."""
    torch, rank = sys.modules.get("torch"), variable("LOCAL_RANK") or ""
    current: int = torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0
    return current or (int(rank) if rank.isdecimal() else 0)


def chosen_state_dir(state_dir: File | None) -> Path:
    """Where an engine that is the caller's own keeps its checkpoints."""
    if not isinstance(state_dir, str | os.PathLike | None) or state_dir == "":
        raise InvalidArgument(f"state_dir must be the path of a folder; got {quoted(state_dir)}.")
    return absolute_path(state_dir or variable("LOSSD_STATE_DIR") or "lossd-checkpoints")
