import os
import signal
import stat
import tempfile
from pathlib import Path

import psutil
import pytest
from support.problems import LARGE, assert_solves, assert_works, problem
from support.servers import eventually, running_python

from lossd.client import TooLarge, Unavailable, connect

OWNER = """
    import signal, threading
    from support.problems import assert_works
    from lossd.client import connect

    signal.signal(signal.SIGINT, lambda *_: None)
    clients = []
    starter = threading.Thread(target=lambda: clients.append(connect()))  # the server must outlive this thread
    starter.start()
    starter.join()
    print(clients[0].address, flush=True)
    for _ in sys.stdin:
        assert_works(clients[0])
        print("works", flush=True)
"""


@pytest.fixture(autouse=True)
def no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LOSSD_")]:
        monkeypatch.delenv(name)


def folder_of(address):
    return Path(address.strip().removeprefix("unix:")).parent


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_connect_starts_a_private_server_that_takes_its_settings_and_ends_with_the_client(monkeypatch):
    monkeypatch.setenv("LOSSD_MEMORY_LIMIT", "16MiB")
    monkeypatch.setenv("LOSSD_ADDRESS", " ")
    others = set(psutil.Process().children())
    with connect() as client:
        [server] = set(psutil.Process().children()) - others
        assert stat.S_IMODE(folder_of(client.address).stat().st_mode) == 0o700
        assert not server.net_connections("inet")
        out = client.cross_entropy(*problem(*LARGE))
        with pytest.raises(TooLarge, match="16 MiB"):
            client.cross_entropy(*problem(5000, 1000))
    assert has_ended(server)
    assert not folder_of(client.address).exists()
    assert_solves(out, *problem(*LARGE))


def test_lossd_address_takes_the_place_of_a_private_server(monkeypatch, server):
    monkeypatch.setenv("LOSSD_ADDRESS", server.address)
    with connect() as client:
        assert client.address == server.address
        assert_works(client)


def test_a_private_server_that_cannot_start_says_why(monkeypatch):
    monkeypatch.setenv("LOSSD_THREADS", "many")
    with pytest.raises(Unavailable, match=r"(?s)did not start.*--threads"):
        connect()


def test_a_private_server_starts_under_a_temporary_folder_too_deep_for_a_socket(monkeypatch, tmp_path):
    deep = tmp_path / ("x" * 100)
    deep.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(deep))
    with connect() as client:
        assert_works(client, LARGE)


@pytest.mark.parametrize("end", ["exit", "kill"])
def test_a_private_server_survives_ctrl_c_and_ends_with_its_parent(end):
    with running_python(OWNER) as owner:
        folder = folder_of(owner.stdout.readline())
        [server] = psutil.Process(owner.pid).children()
        os.killpg(owner.pid, signal.SIGINT)
        print(file=owner.stdin, flush=True)
        assert owner.stdout.readline() == "works\n"
        if end == "kill":
            owner.kill()
        assert owner.communicate(timeout=60) == ("", "")
        eventually(lambda: has_ended(server))
    assert not folder.exists()
