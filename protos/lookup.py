"""The servers that a name stands for."""

import socket


def look_up(host: str, port: int) -> list[str]:
    """Each numeric address, in order. Raises OSError if the name has none."""
    try:
        return sorted({str(where[0]) for *_, where in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)})
    except UnicodeError as error:
        raise OSError(error) from None


def servers_behind(host: str, port: int) -> list[str]:
    """As HOST:PORT, and of one family, so that a server that has an address in each counts once."""
    return servers_among(look_up(host, port), port)


def servers_among(found: list[str], port: int) -> list[str]:
    return [f"{each}:{port}" for each in found if ":" not in each] or [f"[{each}]:{port}" for each in found]
