"""A table whose first row counts its steps, and ways to keep a server waiting."""

import contextlib

import numpy as np

from lossd.client import connect
from lossd.protos import parameters_pb2, parameters_pb2_grpc

from .wire import open_channel

ONE_ROW_BYTES = 40  # of the gradient that `add_ones` leaves: a row, its id and a hash table


@contextlib.contextmanager
def tidy_client(address, run):
    """Of a shared server, on which it leaves no parameter."""
    with connect(address, run=run, timeout=60) as client:
        yield client
        for handle in client.list_parameters().values():
            client.delete(handle)


def new_table(client, name="table", rows=3, **options):
    return client.put(name, np.zeros((rows, 2)), trainable=True, **options)


def add_ones(client, table, row=0, **options):
    client.accumulate("embedding", np.ones((1, 2)), input=[row], weight=table, **options)


def add_as_head(client, table):
    """A dense gradient, of zeros."""
    client.accumulate("linear_cross_entropy", 1.0, input=np.zeros((1, 2)), linear_weight=table, target=[0])


def train(client, table, steps=1):
    for _ in range(steps):
        add_ones(client, table)
        client.step(table, "sgd", lr=1)
    return table


def steps_in(client, table):
    return -client.get(table)[0, 0]


@contextlib.contextmanager
def slow_get(client, name):
    """A reader that stalls inside the block. It holds a parameter of over 4 MiB, which gRPC's buffers cannot."""
    with open_channel(client.address, ("grpc.http2.bdp_probe", 0)) as channel:
        request = parameters_pb2.GetRequest(parameter={"run": client.run, "name": name})
        replies = parameters_pb2_grpc.ParameterServiceStub(channel).Get(request)
        next(replies)
        yield
        replies.cancel()


def ranks_of(client, world_size, name="table", rows=3):
    """Each rank's handle to a new table."""
    first = new_table(client, name, rows, world_size=world_size)
    return [first, *[client.attach(name, rank=rank, world_size=world_size) for rank in range(1, world_size)]]


def together(call, handles, *arguments, **options):
    """The result of a non-blocking call that each of these ranks makes."""
    first, *others = [future.result() for future in [call(each, *arguments, **options) for each in handles]]
    np.testing.assert_equal(others, [first] * len(others))
    return first
