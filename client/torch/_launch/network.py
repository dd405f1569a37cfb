"""The address at which the other hosts of a job reach this one."""

import ipaddress
import socket
from collections.abc import Sequence
from typing import NamedTuple, Self

import psutil

from lossd.client._environment import variable
from lossd.protos.errors import InvalidArgument, quoted


class WayToMaster(NamedTuple):
    """The two ends of a connection from a host to torch.distributed's MASTER_ADDR."""

    source: str
    master: str

    @classmethod
    def of_this_host(cls) -> Self:
        """Where GLOO_SOCKET_IFNAME chooses an interface, as for a faster network, the source is its address."""
        if interfaces := variable("GLOO_SOCKET_IFNAME"):
            return cls(address := _address_of(interfaces.split(",")[0]), address)
        if not (master := variable("MASTER_ADDR")):
            raise InvalidArgument("start_shards needs MASTER_ADDR, which torchrun sets, or GLOO_SOCKET_IFNAME.")
        try:
            family, kind, *_, where = socket.getaddrinfo(master, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(where)  # which only looks the route up
                return cls(probe.getsockname()[0], str(where[0]))
        except OSError as error:
            raise InvalidArgument(f"there is no route to MASTER_ADDR, {quoted(master)}: {error.strerror}.") from None

    def listening_host(self, of_all: Sequence[Self]) -> str:
        """The master's own name often leads it to loopback. It then listens where the others find it."""
        is_loopback = ipaddress.ip_address(self.source).is_loopback
        from_afar = [each.master for each in of_all if not ipaddress.ip_address(each.master).is_loopback]
        host = from_afar[0] if is_loopback and from_afar else self.source
        return f"[{host}]" if ":" in host else host


def _address_of(interface: str) -> str:
    for each in psutil.net_if_addrs().get(interface, ()):
        if each.family in (socket.AF_INET, socket.AF_INET6) and not ipaddress.ip_address(each.address).is_link_local:
            return each.address
    raise InvalidArgument(f"GLOO_SOCKET_IFNAME names {quoted(interface)}, which is no interface with an address.")
