"""A client whose list of shards is wrong is refused, by name, before it reads or changes anything."""

import numpy as np
import pytest
from support.servers import run_python

from lossd.client import Conflict, InvalidArgument, connect

CALLS = {
    "put": lambda client, table: client.put("other", np.zeros((4, 2))),
    "get": lambda client, table: client.get("table"),
    "lookup": lambda client, table: client.forward("embedding", input=[0, 1, 2], weight=table),
    "step": lambda client, table: client.step(table, "sgd", lr=1),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("chosen", "message"),
    [
        ([0, 2, 1], r"shard [12] \(127.*as shard '[12]/3', but it is shard [12]/3"),
        ([0, 1], r"shard [01] \(127.*as shard '[01]/2', but it is shard [01]/3"),
        ([0], r"as shard '0/1', but it is shard 0/3"),
        ([0, 1, 3], r"shard 2 \(127.*was started without --shard"),
        ([0, 1, 4], r"shard 2 \(localhost.*but it is shard 1/3"),
    ],
    ids=["order", "missing", "alone", "stranger", "doubled"],
)
def test_a_wrong_list_is_refused(client, three_shards, tcp_server, run, call, chosen, message):
    known = [*three_shards.addresses, tcp_server.address, three_shards.addresses[1].replace("127.0.0.1", "localhost")]
    table = client.put("table", np.zeros((3, 2)), trainable=True)
    with connect(shards=[known[each] for each in chosen], run=run) as wrong, pytest.raises(Conflict, match=message):
        CALLS[call](wrong, table)
    assert [each.ticket(0).round for each in client.list_parameters().values()] == [0]


@pytest.mark.parametrize("call", CALLS)
def test_a_shard_is_not_taken_for_a_whole_server(client, three_shards, run, call):
    table = client.put("table", np.zeros((3, 2)), trainable=True)
    message = r"this server is shard 1/3.*connect\(shards="
    with connect(three_shards.addresses[1], run=run) as wrong, pytest.raises(Conflict, match=message):
        CALLS[call](wrong, table)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shards": ["a:1", "b:1", " a:1"]}, "shards 0 and 2 both have the address 'a:1'"),
        ({"shards": []}, "shards must be a list"),
        ({"shards": 3}, "shards must be a list"),
        ({"shards": [["a:1", "b:1"]]}, "each shard must be one"),
        ({"shards": "a:1,b"}, "an address must be HOST:PORT"),
        ({"shards": ["a:1"], "address": "b:1"}, "not both"),
        ({"shards": ["a:1", "b:1"], "state_dir": "x"}, "state_dir is for a private server"),
    ],
)
def test_what_is_no_list_of_shards_is_refused(arguments, message):
    with pytest.raises(InvalidArgument, match=message):
        connect(**arguments)


def test_a_list_of_one_is_a_single_server(single, tcp_server, run):
    single.put("table", [1.0])
    with connect(shards=[tcp_server.address], run=run) as client:
        assert (client.get("table"), client.address) == ([1], tcp_server.address)


def test_the_variable_lists_them_and_a_forked_child_can_use_them(client, three_shards, run):
    script = """
        import os, sys
        from lossd.client import connect

        client = connect(run=sys.argv[1])
        table = client.put("table", [[1.0], [2.0], [3.0]])
        if child := os.fork():
            print(client.is_serving(), os.waitpid(child, 0)[1])
        else:
            os._exit(int(client.embedding_bags([[[0, 1, 2]]], [table]).item() != 6))
    """
    assert run_python(script, run, env={"LOSSD_SHARDS": ", ".join(three_shards.addresses)}) == "True 0\n"
