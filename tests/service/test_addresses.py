from support.problems import SMALL, assert_works
from support.servers import Server

from lossd.client import connect
from lossd.server.kernels.cache import cache_folder


def test_a_tilde_in_a_sockets_path_is_the_home_folder(short_folder, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(cache_folder(variable="NUMBA_CACHE_DIR")))  # which spares a compilation
    monkeypatch.setenv("HOME", str(short_folder))
    with Server("--listen", "unix:~/socket"), connect("unix:~/socket") as client:
        assert (short_folder / "socket").is_socket()
        assert_works(client, SMALL)
