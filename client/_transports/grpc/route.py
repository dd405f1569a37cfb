"""Where a client's calls go, and gRPC's channels to there."""

import functools
import ipaddress
import json
import math
import re
import time
from collections.abc import Sequence

import grpc

from lossd.client._concurrency.signals import uninterrupted, wait
from lossd.protos.addresses import grpc_target, host_and_port, is_local, unix_path
from lossd.protos.errors import DeadlineExceeded, InvalidArgument, LossdError, Unavailable, quoted
from lossd.protos.lookup import look_up, servers_among
from lossd.protos.shards import Shard
from lossd.protos.status import from_rpc

from .credentials import Credentials
from .resolver import Resolver

_GRPC_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # or a client's two channels would share one connection
    ("grpc.enable_retries", 0),  # the SDK retries by itself
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.bdp_probe", 0),  # by which gRPC would come to buffer most of a large reply beside its array
    ("grpc.http2.lookahead_bytes", 16 * 1024**2),
    ("grpc.http2.max_frame_size", 2 * 1024**2),
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
    ("grpc.http2.ping_timeout_ms", 5000),  # without which gRPC waits a minute for a ping's answer
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time that a connection may take to open
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.service_config_disable_resolution", 1),
]
# The health check keeps calls from a replica that is still warming up.
_BALANCING = json.dumps({"loadBalancingConfig": [{"round_robin": {}}], "healthCheckConfig": {"serviceName": ""}})

# A server that has answered is probably restarting. With one that never has, the address is probably wrong.
_PATIENCE_SECONDS, _FIRST_PATIENCE_SECONDS = 30.0, 1.0

# Between look-ups of a name in a list, and of one that must stand for one server.
_REPLICA_REFRESH_SECONDS, _SERVER_REFRESH_SECONDS = 30.0, 5.0


def split_addresses(given: object) -> list[str]:
    if isinstance(given, str):
        given = [given] if unix_path(given) else given.split(",")
    if not isinstance(given, list | tuple) or not given:
        raise ValueError(f"the address must be HOST:PORT or unix:PATH, or a list of replicas; got {quoted(given)}.")
    for address in given:
        if not isinstance(address, str) or not _is_address(address.strip()):
            raise ValueError(
                f"an address must be HOST:PORT or unix:PATH, such as '127.0.0.1:50051'; got {quoted(address)}."
            )
        if len(given) > 1 and (unix_path(address) or "/" in address):
            raise ValueError(f"each replica in a list must be HOST:PORT; got {quoted(address)}.")
    return [address.strip() for address in given]


def _is_address(text: str) -> bool:
    """gRPC would take any other text for a name to look up, at port 443. Of its own schemes, only dns: is of use."""
    if unix_path(text):
        return text.lower() != "unix:"
    return bool(host_and_port(text)) and ("/" not in text or text.startswith("dns:"))


class Route:
    """One server or several replicas. Unlike the channels that it opens, it is still of use after a fork."""

    def __init__(
        self, addresses: Sequence[str], credentials: Credentials, patience: float | None, shard: Shard | None = None
    ) -> None:
        if credentials.token.value and not credentials.tls and not all(map(is_local, addresses)):
            raise ValueError(
                f"the token would travel to {', '.join(addresses)} in the clear. Turn TLS on with tls= or "
                "LOSSD_TLS_CA, or send no token."
            )
        self.addresses, self.credentials, self._patience = addresses, credentials, patience
        self.name, self.shard = ",".join(addresses), shard
        self.reached = False
        self._is_one_server = len(addresses) == 1 and _needs_no_dns(addresses[0])
        self._numeric_replicas: set[tuple[str, int]] = set()
        self._named_replicas: list[tuple[Resolver, int]] = []
        self._servers: Resolver | None = None  # behind the only address, if that is a name
        self._port = 0
        self._pinned: list[str] = []  # the addresses of the one server behind that name, once a call has needed one
        for host, port in filter(None, map(host_and_port, addresses)):
            if len(addresses) == 1:
                if not self._is_one_server and "/" not in host:
                    self._servers = Resolver(functools.partial(look_up, host, port), _SERVER_REFRESH_SECONDS)
                    self._port = port
            elif _is_numeric(host):
                self._numeric_replicas.add((host, port))
            else:
                resolver = Resolver(functools.partial(look_up, host, port), _REPLICA_REFRESH_SECONDS)
                self._named_replicas.append((resolver, port))

    def patience(self) -> float:
        """The seconds for which a call goes on trying while no server can be reached."""
        if self._patience is not None:
            return self._patience
        return _PATIENCE_SECONDS if self.reached else _FIRST_PATIENCE_SECONDS

    def resolved_since(self) -> float:
        """When the last name in the list got its first answer: infinity until then."""
        return max((resolver.first_ended for resolver, _ in self._named_replicas), default=-math.inf)

    def check_one_server(self, timeout: float = math.inf) -> float:
        """For calls that change what a server holds. Returns what is left of `timeout`.

        It waits for a look-up only until the name first has an address. Later ones run in the background.
        """
        if self._is_one_server:
            return timeout
        refusal = f"parameters are put and trained on one server, but the client has {self.name}"
        if not (servers := self._servers):
            raise InvalidArgument(f"{refusal}. Connect to one HOST:PORT.")
        with uninterrupted():
            if servers.addresses:
                servers.refresh()
            else:  # if it finds none, the call fails or waits as any other does
                began = time.monotonic()
                if not wait(servers.start().wait, timeout):
                    raise DeadlineExceeded(f"the name in {self.name} was not resolved within {timeout:g} s.")
                timeout = round(timeout - (time.monotonic() - began), 3)
        if len(found := self._pin(servers)) > 1:
            raise InvalidArgument(f"{refusal}, which stands for {', '.join(found)}. Connect to one of them.")
        return timeout

    def _pin(self, servers: Resolver) -> list[str]:
        """The servers behind the name. If there is one, all calls go to it: gRPC's own look-ups might find more."""
        if len(found := servers_among(addresses := servers.addresses, self._port)) == 1:
            self._pinned = addresses
        return found

    def target(self) -> str | None:
        """gRPC takes one name or a list of numeric addresses, so this has the replicas whose addresses are known."""
        if self._pinned and self._servers:
            self._servers.refresh()
            self._pin(self._servers)
            return _numeric_target([(host, self._port) for host in self._pinned])
        if len(self.addresses) == 1:
            return grpc_target(self.addresses[0])
        known = set(self._numeric_replicas)
        for resolver, port in self._named_replicas:
            resolver.refresh()
            if not resolver.has_failed:  # or the replica is down
                known.update((host, port) for host in resolver.addresses)
        return _numeric_target(sorted(known)) if known else None

    def open(self, target: str, certificates: grpc.ChannelCredentials | None) -> grpc.Channel:
        options: list[tuple[str, int | str]] = list(_GRPC_OPTIONS)
        if not self._is_one_server:  # even a name with one address, since it may gain more
            options.append(("grpc.service_config", _BALANCING))
        server_name = (tls := self.credentials.tls) and tls.server_name
        if server_name or self._pinned or (tls and len(self.addresses) > 1):
            options.append(("grpc.default_authority", server_name or self.addresses[0]))
        if certificates:
            return grpc.secure_channel(target, certificates, options)
        return grpc.insecure_channel(target, options)

    def explain(self, failure: grpc.RpcError) -> LossdError:
        error = from_rpc(failure, self.name)
        if not isinstance(error, Unavailable) or self.reached:
            return error
        if "Expected SETTINGS frame" in str(error):
            return Unavailable(f"{error}. What answers there is not gRPC: is it the port of the metrics?")
        # TLS that only one side speaks, or a client certificate that is refused, ends a connection without a word.
        if re.search("closed|reset|pipe|shake", str(error)):
            with_tls = "the server's certificate and the client's"
            return Unavailable(
                f"{error}. Check {with_tls if self.credentials.tls else 'whether the server needs TLS'}."
            )
        return error


def _numeric_target(found: Sequence[tuple[str, int]]) -> str:
    if not any(":" in host for host, _ in found):
        return "ipv4:" + ",".join(f"{host}:{port}" for host, port in found)
    return "ipv6:" + ",".join(f"[{'' if ':' in host else '::ffff:'}{host}]:{port}" for host, port in found)


def _needs_no_dns(address: str) -> bool:
    return is_local(address) or _is_numeric(address.rpartition(":")[0].strip("[]"))


def _is_numeric(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True
