"""Addresses as users write them: HOST:PORT or unix:PATH."""

from pathlib import Path
from urllib.parse import quote


def unix_path(address: str) -> Path | None:
    scheme, _, path = address.strip().partition(":")
    return Path(path.removeprefix("//")).absolute() if scheme.lower() == "unix" else None


def grpc_target(address: str) -> str:
    path = unix_path(address)
    return f"unix:{quote(str(path))}" if path else address.strip()
