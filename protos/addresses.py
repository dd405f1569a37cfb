"""Addresses as users write them, HOST:PORT or unix:PATH, and paths."""

import contextlib
import ipaddress
import os
from pathlib import Path
from urllib.parse import quote

CALLER = "lossd-caller"  # the metadata in which a client names itself


def absolute_path(text: str | os.PathLike[str]) -> Path:
    """`~` is the home folder, since no shell expands it in a variable, in quotes or after a colon."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111  # pathlib's raises for an unknown user
    with contextlib.suppress(FileNotFoundError):  # the working directory has been deleted
        path = path.absolute()
    return path


def unix_path(address: str) -> Path | None:
    scheme, _, path = address.strip().partition(":")
    return absolute_path(path.removeprefix("//")) if scheme.lower() == "unix" else None


def host_and_port(address: str) -> tuple[str, int] | None:
    """An IPv6 host comes without its brackets."""
    host, _, port = address.strip().rpartition(":")
    return (host.strip("[]"), int(port)) if host and port.isdecimal() and int(port) <= 65535 else None


def is_local(address: str) -> bool:
    """Whether it is a Unix socket or on loopback. No name but localhost counts, since DNS can change its mind."""
    host = address.strip().rpartition(":")[0].strip("[]")
    try:
        return bool(unix_path(address)) or host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def grpc_target(address: str) -> str:
    path = unix_path(address)
    return f"unix:{quote(str(path))}" if path else address.strip()
