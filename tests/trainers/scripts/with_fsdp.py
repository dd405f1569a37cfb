import pytest
import torch
import torch.distributed as distributed
from common import Recommender, compare, examples, placed, seed, weights
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from lossd.client import InvalidArgument

distributed.init_process_group("gloo")
MESH = init_device_mesh("cpu", (distributed.get_world_size(),))


def train(way):
    """Left local it is under DDP, since the server averages the gradients that FSDP would ignore."""
    seed()
    model = wrapped = placed(Recommender(), way)
    before = weights(model)
    if way == "local":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=MESH, ignored_params={model.users.weight, model.items.weight})
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05, eps=1e-3)
    for step in range(3):
        wrapped(examples(4, 10 * step + distributed.get_rank())).backward()
        optimizer.step()
        optimizer.zero_grad()
    return before, {name: getattr(each, "full_tensor", each.clone)() for name, each in weights(model).items()}


compare(train, ways=["local", "auto"])
with pytest.raises(InvalidArgument, match="FSDP cannot shard it: pass it among the ignored parameters"):
    fully_shard(placed(Recommender(), "auto", "refused"), mesh=MESH)
distributed.destroy_process_group()
