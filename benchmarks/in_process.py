"""The server's ops without its transport: the same checks, stages and kernels, on as many threads."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lossd.protos import lossd_pb2 as pb
from lossd.protos.attributes import encode_attributes
from lossd.protos.pool import Pool, private_block
from lossd.protos.tensors import Spec, encode_specs
from lossd.server import Settings
from lossd.server.engine.plans import check_header
from lossd.server.kernels.cpu import CpuBackend
from lossd.server.scheduling.batches import run_batch


class Kernels:
    """Has the `forward` and `backward` of a client. Results come from a pool of buffers, as on a server."""

    def __init__(self):
        self._backend = CpuBackend(Settings().threads)
        self._threads, self._pool = ThreadPoolExecutor(self._backend.workers), Pool(private_block, lambda *_: None)

    def forward(self, op, **arguments):
        return self._call(pb.METHOD_FORWARD, op, arguments)

    def backward(self, op, grad_output, **arguments):
        return self._call(pb.METHOD_BACKWARD, op, arguments | {"grad_output": grad_output})

    def cross_entropy(self, logits, target, **arguments):
        return self._call(pb.METHOD_CROSS_ENTROPY, "cross_entropy", arguments | {"input": logits, "target": target})

    def _call(self, method, op, arguments):
        inputs = {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}
        header = pb.CallHeader(
            method=method,
            op=op,
            inputs=encode_specs({name: Spec(array.shape, array.dtype) for name, array in inputs.items()}),
            attributes=encode_attributes({name: value for name, value in arguments.items() if name not in inputs}),
        )
        plan = check_header(header.SerializeToString(deterministic=True), self._backend)[0].plan
        results = {slot.name: self._allocate(slot) for slot in plan.results}
        for stage in plan.program.stages(inputs, results):
            results |= {name: self._allocate(spec) for name, spec in (stage.late_results or {}).items()}
            indices = iter(range(stage.slices))
            others = [self._threads.submit(self._work, stage, indices) for _ in range(self._backend.workers - 1)]
            self._work(stage, indices)
            for other in others:
                other.result()
        return {plan.signature.results.names[name]: array for name, array in results.items()}

    def _work(self, stage, indices):
        for index in indices:
            _, failures = run_batch(self._backend, [(stage, index)])
            assert not failures, failures

    def _allocate(self, spec):
        nbytes = int(np.prod(spec.shape)) * spec.dtype.itemsize
        return np.ndarray(spec.shape, spec.dtype, self._pool.take(max(1, nbytes))[0])
