"""A sharded client whose calls meet a fault at a chosen moment."""

import contextlib
import threading

from lossd.client import Cancelled, Client, DeadlineExceeded
from lossd.client._transports.grpc.transport import GrpcTransport
from lossd.client._transports.sharded.transport import ShardedTransport
from lossd.protos.shards import Shard


class _Way:
    """Stands in front of the transport to one shard."""

    def __init__(self, shard, address, faults):
        self._transport = GrpcTransport.to_address(address, faults.patience, None, None, None, shard)
        self._index, self._faults = shard.index, faults

    def __getattr__(self, name):
        return getattr(self._transport, name)

    def start(self, first, then, timeout, deliver):
        method = then.method if then else "Backward" if first.trains else "Forward"
        fault = self._faults.take(method, self._index)
        if self._faults.is_dead:
            deliver(Cancelled("the rank is dead."))
            return lambda: None
        if fault:
            return fault(lambda deliver: self._transport.start(first, then, timeout, deliver), deliver) or (
                lambda: None
            )
        return self._transport.start(first, then, timeout, deliver)


class Faults:
    """A fault is a function of `send` and `deliver`, which takes the place of `send(deliver)`."""

    patience = 0.5

    def __init__(self, addresses, run, timeout=20):
        ways = [_Way(*each, self) for each in zip(Shard.all(len(addresses)), addresses, strict=True)]
        self.client = Client(ShardedTransport(ways), run=run, timeout=timeout)
        self._planted, self.is_dead = {}, False

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()

    @contextlib.contextmanager
    def at(self, method, shard, fault):
        """The next such call meets it, which must come inside the block."""
        self.plant(method, shard, fault)
        yield
        assert not self._planted

    def plant(self, method, shard, fault):
        self._planted[method, shard] = fault

    def take(self, method, shard):
        return self._planted.pop((method, shard), None)

    def die(self, send, deliver):
        """The fault of a rank that is killed: neither this call nor any later one leaves."""
        self.is_dead = True
        deliver(Cancelled("the rank is dead."))


def lose_request(send, deliver):
    deliver(DeadlineExceeded("the request was lost."))


def lose_reply(send, deliver):
    return send(lambda outcome: deliver(DeadlineExceeded("the reply was lost.")))


def repeat(send, deliver):
    """As a transport does when its connection breaks before the reply."""

    def send_again():
        try:
            send(deliver)
        except Cancelled as error:  # the client has closed
            deliver(error)

    return send(lambda outcome: threading.Thread(target=send_again).start())


def after(action):
    """The call leaves once that is done."""
    return lambda send, deliver: action() or send(deliver)
