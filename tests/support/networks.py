"""Hosts on one machine: network namespaces with no way out, apart from a cable between two of them."""

import contextlib
import secrets

from .tools import run


@contextlib.contextmanager
def network_namespace():
    """The words that run a command inside it."""
    run("ip", "netns", "add", name := f"lossd-{secrets.token_hex(4)}")
    try:
        run("ip", "-netns", name, "link", "set", "lo", "up")
        yield "ip", "netns", "exec", name
    finally:
        run("ip", "netns", "delete", name)


@contextlib.contextmanager
def two_hosts(addresses):
    """As `network_namespace`, for each. Its interface eth0 has one of the addresses."""
    with network_namespace() as first, network_namespace() as second:
        run(*first, "ip", "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second[-1])
        for inside, address in zip([first, second], addresses, strict=True):
            run(*inside, "ip", "address", "add", f"{address}/24", "dev", "eth0")
            run(*inside, "ip", "link", "set", "eth0", "up")
        yield first, second
