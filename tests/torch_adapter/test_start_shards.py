"""Shards that a job starts for itself. `tests/deploy/test_torchrun.py` has real hosts, and restarts."""

import contextlib
import json

import psutil
import pytest
from support.servers import eventually, free_address, running_python

import lossd.client.torch as remote
from lossd.client import InvalidArgument, Normal, TooLarge
from lossd.client.torch._launch.network import WayToMaster
from lossd.server.app.settings import half_the_memory
from lossd.server.memory.budget import in_units

# Each rank passes for a host. Rank 0 leaves first, and rank 1 goes on when it is told to.
RANK = """
import json, sys, psutil, torch.distributed as distributed
import lossd.client.torch as remote
from lossd.client import TLS, LossdError, Normal, connect

def refusal(call):
    try:
        call()
    except LossdError as error:
        return f"{type(error).__name__}: {error}"

distributed.init_process_group("gloo")
rank = distributed.get_rank()
store = distributed.group.WORLD.get_group_store()
before = set(store.list_keys())
report = {"unlike": refusal(lambda: remote.start_shards(run=str(rank)))}
report["broken"] = refusal(lambda: remote.start_shards(memory_limit="lots" if rank else None))
report["left over"] = len(psutil.Process().children())
client = remote.start_shards(run="job", state_dir=sys.argv[1])
table = remote.Parameter("table", Normal((5, 2)), client=client)
for name, options in {"in the clear": {}, "with TLS": {"tls": TLS(server_name="lossd-shard")}}.items():
    with connect(client.address, run="job", patience=0, **options) as stranger:
        report[name] = refusal(stranger.list_parameters)
distributed.barrier()
report["addresses"] = list(set(store.list_keys()) - before)  # which a restarted job would find
distributed.barrier()
distributed.destroy_process_group()
print(json.dumps(report | {"servers": [each.pid for each in psutil.Process().children()]}), flush=True)
if rank:
    input()
    client.save("last")
    print(list(client.list_checkpoints()), flush=True)
    input()
"""


def has_ended(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def test_the_shards_of_two_hosts_let_only_the_job_in_and_last_as_long_as_any_rank(tmp_path):
    host, _, port = free_address().partition(":")
    job = {"MASTER_ADDR": host, "MASTER_PORT": port, "WORLD_SIZE": "2", "GRPC_VERBOSITY": "none"}
    with contextlib.ExitStack() as stack:
        first, second = ranks = [
            stack.enter_context(running_python(RANK, tmp_path, env=job | {"RANK": rank, "GROUP_RANK": rank}))
            for rank in "01"
        ]
        servers = []
        for rank in ranks:
            report = json.loads(rank.stdout.readline() or pytest.fail(rank.stderr.read()))
            assert "rank 0 has run='0' and per_node=1, and rank 1 has '1'" in report["unlike"]
            assert ("on rank 1" in report["broken"], "--memory-limit" in report["broken"]) == (True, True)
            assert (report["left over"], report["addresses"]) == (0, [])
            assert [report[way].partition(":")[0] for way in ("in the clear", "with TLS")] == ["Unavailable"] * 2
            servers += map(psutil.Process, report["servers"])
        assert len(servers) == 2
        assert (first.wait(60), first.stderr.read()) == (0, "")
        with pytest.raises(psutil.TimeoutExpired):
            servers[0].wait(1)
        print(file=second.stdin, flush=True)
        assert second.stdout.readline() == "['last']\n"
        second.kill()
        eventually(lambda: all(map(has_ended, servers)))


def test_outside_a_job_they_divide_this_host_leave_its_gpus_alone_and_end_with_the_client(tmp_path, monkeypatch):
    monkeypatch.setenv("LOSSD_DEVICE", "")
    before = set(psutil.Process().children())
    with remote.start_shards(per_node=2, state_dir=tmp_path) as client:
        servers = set(psutil.Process().children()) - before
        assert (len(servers), client.address.count("unix:")) == (2, 2)
        assert [each.environ()["LOSSD_DEVICE"] for each in servers] == ["cpu"] * 2
        with pytest.raises(TooLarge, match=in_units(half_the_memory() // 2)):
            client.put("table", Normal((half_the_memory() // 4 + 2**20, 1)))
    assert all(map(has_ended, servers))


@pytest.mark.parametrize("per_node", [0, 1.5, "2", 65])
def test_a_wrong_number_of_servers_is_refused(per_node):
    with pytest.raises(InvalidArgument, match="per_node must be an integer from 1 to 64"):
        remote.start_shards(per_node=per_node)


def test_a_rank_that_has_not_joined_its_job_is_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InvalidArgument, match="init_process_group"):
        remote.start_shards()


def test_a_master_whose_name_leads_it_to_loopback_listens_where_the_others_find_it():
    ways = [WayToMaster("127.0.0.1", "127.0.1.1"), WayToMaster("fd00::2", "fd00::1")]
    assert [each.listening_host(ways) for each in ways] == ["[fd00::1]", "[fd00::2]"]
