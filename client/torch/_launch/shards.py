"""`start_shards`."""

import atexit
import contextlib
import functools
import operator
import secrets
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from lossd.client._checks import checked_name, checked_seconds
from lossd.client._client import Client, connect, own_servers
from lossd.client._environment import File, chosen_state_dir, variable
from lossd.client._private import ChildServer
from lossd.client._transports.grpc.credentials import TLS
from lossd.protos.errors import InvalidArgument, quoted

from .identity import SERVER_NAME, UnnamedFile, new_identity
from .network import WayToMaster
from .ranks import Ranks

_MOST_PER_NODE = 64


class _Introduction(NamedTuple):
    host: str
    run: str
    per_node: int


class _Access(NamedTuple):
    """How a host's servers are reached and guarded. As it stands, that is by Unix sockets."""

    host: str | None = None
    flags: Sequence[str] = ()
    files: Sequence[int] = ()
    tls: TLS | bool = False
    token: str = ""
    patience: float | None = 0  # since nothing restarts a server


def start_shards(
    *,
    run: str = "",
    per_node: int = 1,
    memory_limit: int | str | None = None,
    state_dir: File | None = None,
    timeout: float = 300.0,
) -> Client:
    """Start `per_node` servers on each host of a torchrun job, and give a client that has them as its shards.

    Every rank calls it, after `init_process_group`. Outside of a job it starts them on this host. They end with the
    job, or once every rank has closed its client. Between hosts they need the job's own certificates and token.

    A host's servers share its cores and half of its memory, unless `memory_limit` gives each one's, such as "64GiB".
    They take other settings from the LOSSD_* variables, and by default use the CPU. `run`, `state_dir` and
    `timeout` are those of `connect`. To resume on other hosts, `state_dir` must be a folder that all of them share.
    """
    servers: list[ChildServer] = []
    with Ranks.meeting() as ranks, contextlib.ExitStack() as kept, contextlib.ExitStack() as on_failure:
        hosts = _hosts_of(ranks.gather(lambda: _introduce(run, per_node, timeout)))
        access = _Access() if len(set(hosts)) == 1 else _secure(ranks, kept)

        def start_own() -> list[str]:
            """The first rank on each host starts its servers."""
            if hosts.index(hosts[ranks.rank]) == ranks.rank:
                flags = ["--metrics", "off", "--state-dir", str(chosen_state_dir(state_dir)), *access.flags]
                flags += ["--connection-seconds", "0", "--per-host", str(per_node)]  # there is no replica to find
                flags += [] if memory_limit is None else ["--memory-limit", str(memory_limit)]
                first, count = per_node * len(set(hosts[: ranks.rank])), per_node * len(set(hosts))
                each_ones = [[*flags, "--shard", f"{first + number}/{count}"] for number in range(per_node)]
                _start_side_by_side(each_ones, access, lambda server: servers.append(on_failure.enter_context(server)))
            return [server.address for server in servers]

        addresses = [address for some in ranks.gather(start_own) for address in some]
        options: dict[str, Any] = {"tls": access.tls, "token": access.token, "patience": access.patience}
        client = on_failure.enter_context(connect(shards=addresses, run=run, timeout=timeout, **options))
        ranks.gather(client.is_serving)
        on_failure.pop_all()
        for server in servers:
            kept.enter_context(server)
            if ranks.count > 1:  # the others may still be saving when this one is done
                kept.callback(server.release)
        own_servers(client, kept.pop_all())
    atexit.register(client.close)
    return client


def _introduce(run: str, per_node: int, timeout: float) -> _Introduction:
    checked_seconds(timeout)
    if not (hasattr(per_node, "__index__") and 1 <= operator.index(per_node) <= _MOST_PER_NODE):
        raise InvalidArgument(f"per_node must be an integer from 1 to {_MOST_PER_NODE}; got {quoted(per_node)}.")
    return _Introduction(variable("GROUP_RANK") or socket.gethostname(), checked_name("run", run), int(per_node))


def _hosts_of(ranks: Sequence[_Introduction]) -> list[str]:
    for rank, each in enumerate(ranks):
        if (each.run, each.per_node) != (ranks[0].run, ranks[0].per_node):
            raise InvalidArgument(
                f"every rank must call start_shards alike, but rank 0 has run={quoted(ranks[0].run)} and "
                f"per_node={ranks[0].per_node}, and rank {rank} has {quoted(each.run)} and {each.per_node}."
            )
    return [each.host for each in ranks]


def _secure(ranks: Ranks, kept: contextlib.ExitStack) -> _Access:
    """Each end of a connection proves that it has one of the ranks' keys, so the token alone lets nobody in."""
    identity = functools.cache(new_identity)
    offers = ranks.gather(lambda: (WayToMaster.of_this_host(), identity()[1], secrets.token_urlsafe()))
    ways, certificates, tokens = zip(*offers, strict=True)
    own, trusted = (
        kept.enter_context(contextlib.closing(UnnamedFile(b"".join(each)))) for each in (identity(), certificates)
    )
    return _Access(
        host=ways[ranks.rank].listening_host(ways),
        flags=["--tls-cert", own.path, "--tls-key", own.path, "--tls-client-ca", trusted.path],
        files=[own.descriptor, trusted.descriptor],
        tls=TLS(ca=trusted.path, cert=own.path, key=own.path, server_name=SERVER_NAME),
        token=tokens[0],
        patience=None,
    )


def _start_side_by_side(flags: Sequence[list[str]], access: _Access, keep: Callable[[ChildServer], None]) -> None:
    """`keep` gets each server that has started, in order, even if another has not."""
    variables = {"LOSSD_DEVICE": variable("LOSSD_DEVICE") or "cpu", "LOSSD_TOKEN": access.token}  # GPUs are the ranks'
    start = functools.partial(ChildServer, host=access.host, variables=variables, files=access.files)
    with ThreadPoolExecutor(len(flags)) as pool:
        starts = [pool.submit(start, each) for each in flags]
    for each in sorted(starts, key=lambda each: each.exception() is not None):
        keep(each.result())
