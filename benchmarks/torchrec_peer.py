"""TorchRec's tables, sharded over the ranks of a gloo group."""

import torch
import torch.distributed as distributed
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import construct_module_sharding_plan, row_wise, table_wise
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import RowWiseAdagrad


def _table_wise(lengths):
    """Each table goes to the rank with the fewest lookups so far, the busiest table first."""
    loads, ranks = [0] * distributed.get_world_size(), {}
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        ranks[number] = loads.index(min(loads))
        loads[ranks[number]] += lengths[number]
    return [table_wise(ranks[number]) for number in range(len(lengths))]


SHARDINGS = {"table-wise": _table_wise, "row-wise": lambda lengths: [row_wise() for _ in lengths]}


def packed(ids):
    """One batch's (B, L) ids of each table, as TorchRec takes them. This is not timed."""
    lengths = torch.cat([torch.full((len(each),), each.shape[1], dtype=torch.int32) for each in ids])
    values = torch.cat([each.reshape(-1) for each in ids])
    return KeyedJaggedTensor.from_lengths_sync([f"f{number}" for number in range(len(ids))], values, lengths)


class Tables:
    """Under row-wise Adagrad, which updates in the backward pass. At its fastest, it checks no ids."""

    def __init__(self, rows, width, lengths, sharding, settings):
        configs = [EmbeddingBagConfig(height, width, f"t{n}", feature_names=[f"f{n}"]) for n, height in enumerate(rows)]
        bags, ranks = EmbeddingBagCollection(configs, device=torch.device("meta")), distributed.get_world_size()
        _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), settings)
        sharder = EmbeddingBagCollectionSharder(
            {"bounds_check_mode": BoundsCheckMode.NONE, "stochastic_rounding": False}
        )
        placed = {config.name: each for config, each in zip(configs, SHARDINGS[sharding](lengths), strict=True)}
        plan = construct_module_sharding_plan(bags, placed, sharder, ranks, ranks, "cpu")
        self._model = DistributedModelParallel(
            bags, device=torch.device("cpu"), plan=ShardingPlan({"": plan}), sharders=[sharder]
        )
        with torch.no_grad():
            keys = self._model(packed([torch.zeros(1, 1, dtype=torch.long)] * len(rows))).wait().keys()
        self._order = [int(key.removeprefix("f")) for key in keys]

    def in_own_order(self, pooled):
        """It groups the features by rank. Putting them back in order is not timed."""
        return pooled.unflatten(1, (len(self._order), -1))[:, self._order].flatten(1)

    def write(self, table, ids, values):
        """Those of the rows that this rank holds."""
        for shard in self._model.state_dict()[f"embedding_bags.t{table}.weight"].local_shards():
            own = ids - shard.metadata.shard_offsets[0]
            is_here = (own >= 0) & (own < len(shard.tensor))
            shard.tensor.data[own[is_here]] = values[is_here]

    def step(self, batch, upstream):
        pooled = self._model(batch).wait().values()
        pooled.backward(upstream)
        return pooled
