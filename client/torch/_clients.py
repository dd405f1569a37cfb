"""The client of calls that name none."""

import functools
import threading

from lossd.client._client import Client, connect

_lock = threading.Lock()
_connect_once = functools.cache(connect)


def default_client() -> Client:
    """The process's one `connect()`, made when it is first needed."""
    with _lock:
        return _connect_once()
