"""Row-wise Adagrad gives FBGEMM's own weights and state, on the server and locally."""

import pytest
import torch
import torch.nn.functional as F

import lossd.client.torch as remote
from lossd.client import connect

pytestmark = [
    pytest.mark.trainers,
    pytest.mark.fbgemm,
    pytest.mark.filterwarnings("ignore"),
]  # its own

ROWS, WIDTHS, FEATURES, BATCH = [40, 7], [8, 20], [0, 1, 1], 16


def fbgemm_tables(mode):
    """Without weight decay, which its CPU kernel ignores."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe

    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU) for shape in zip(ROWS, WIDTHS, strict=True)],
        FEATURES,
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
        pooling_mode=tbe.PoolingMode[mode.upper()],
        stochastic_rounding=False,
    )


@pytest.mark.parametrize("where", ["server", "local, sparse", "local, dense"])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_row_wise_adagrad(unix_server, where, mode):
    torch.manual_seed(0)
    theirs = fbgemm_tables(mode)
    with connect(unix_server.address) as client:
        tables = [each.clone().requires_grad_() for each in theirs.split_embedding_weights()]
        if where == "server":
            tables = [remote.Parameter(str(n), each, exists="replace", client=client) for n, each in enumerate(tables)]
        optimizer = remote.RowWiseAdagrad(tables, lr=0.1)
        for _ in range(5):
            ids = [torch.randint(ROWS[table], (BATCH, 3)) for table in FEATURES]
            if where == "server":
                pooled = remote.embedding_bags(ids, [tables[each] for each in FEATURES], mode=mode)
            else:
                pairs = zip(ids, FEATURES, strict=True)
                pooled = torch.cat(
                    [F.embedding_bag(bags, tables[n], mode=mode, sparse="sparse" in where) for bags, n in pairs], 1
                )
            expected = theirs(torch.cat(ids).flatten(), torch.arange(0, 3 * 3 * BATCH + 1, 3))
            torch.testing.assert_close(pooled, expected)
            torch.autograd.backward([pooled, expected], [torch.randn_like(pooled)] * 2)
            optimizer.step()
            optimizer.zero_grad()
        found = [each.get() if where == "server" else each.data for each in tables]
        torch.testing.assert_close(found, theirs.split_embedding_weights())
        sums = [state["sum"] for state in optimizer.state_dict()["state"].values()]
        torch.testing.assert_close(sums, [state[0] for state in theirs.split_optimizer_states()])
