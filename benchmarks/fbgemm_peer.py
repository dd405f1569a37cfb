"""FBGEMM's tables, in this process or behind `torch.distributed.rpc`. Run as a script, it is that server."""

import contextlib
import os
import socket
import subprocess
import sys

os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch's tensors then have huge pages, as lossd's tables do

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from torch.distributed import rpc

OPTIMIZERS = {
    "RowWiseAdagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "Adagrad": EmbOptimType.EXACT_ADAGRAD,
    "SGD": EmbOptimType.EXACT_SGD,
}


def packed(ids):
    """One batch's (B, L) ids of each table, as FBGEMM takes them. This is not timed."""
    lengths = torch.cat([torch.full((len(each),), each.shape[1]) for each in ids])
    return torch.cat([each.reshape(-1) for each in ids]), torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


class Tables:
    """It updates in the backward pass. It does not check ids, which is its fastest setting."""

    def __init__(self, rows, width, optimizer, settings):
        self._bags = SplitTableBatchedEmbeddingBagsCodegen(
            [(height, width, EmbeddingLocation.HOST, ComputeDevice.CPU) for height in rows],
            optimizer=OPTIMIZERS[optimizer],
            learning_rate=settings["lr"],
            eps=settings.get("eps", 0.0),
            stochastic_rounding=False,
            bounds_check_mode=BoundsCheckMode.NONE,
        )

    use_threads = staticmethod(torch.set_num_threads)

    def write(self, table, ids, values):
        self._bags.split_embedding_weights()[table][ids] = values

    def forward(self, indices, offsets):
        self._pooled = self._bags(indices, offsets)
        return self._pooled.detach()

    def backward(self, upstream):
        self._pooled.backward(upstream)


_served = []


def _make(*arguments):
    _served[:] = []
    _served.append(Tables(*arguments))


def _call(method, *arguments):
    return getattr(_served[0], method)(*arguments)


class RemoteTables:
    def __init__(self, *arguments):
        rpc.rpc_sync("server", _make, arguments)

    def __getattr__(self, method):
        return lambda *arguments: rpc.rpc_sync("server", _call, (method, *arguments))


def _join(name, rank, port):
    """These two keep TensorPipe on TCP."""
    os.environ.update(TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"tcp://127.0.0.1:{port}", num_worker_threads=1, _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(name, rank=rank, world_size=2, rpc_backend_options=options)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def rpc_server():
    with subprocess.Popen([sys.executable, __file__, str(port := free_port())]) as process:
        try:
            _join("worker", 1, port)
            yield
            rpc.shutdown()
        finally:
            process.kill()


if __name__ == "__main__":
    _join("server", 0, sys.argv[1])
    rpc.shutdown()
