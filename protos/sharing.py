"""The private socket on which a server hands out shared memory. `docs/protocol.md` describes its use."""

import struct
from pathlib import Path

GREETING = struct.Struct("<16sQ")  # the session's token, and the server's memory limit
COMMAND = struct.Struct("<cQ")  # CREATE with a size, or DROP with a region's id
CREATED = struct.Struct("<Q")  # the region's id, sent with its descriptor; or 0 if there is none to be had

CREATE, DROP = b"C", b"D"


def socket_beside(grpc_socket: Path) -> Path:
    return grpc_socket.with_name(f"{grpc_socket.name}.shm")
