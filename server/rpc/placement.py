"""Where the tensors of a call on a stream lie: in its frame, in shared regions, or in the server's memory."""

from dataclasses import dataclass

from lossd.protos import lossd_pb2 as pb
from lossd.protos.errors import InvalidArgument
from lossd.protos.framing import LARGE_BYTES
from lossd.protos.tensors import Array
from lossd.server.engine.plans import Plan
from lossd.server.memory.host import HostMemory

from .regions import Regions


@dataclass(slots=True)
class Tensors:
    inputs: list[Array]
    results: list[Array]
    awaited: list[Array]  # the inputs that chunks must fill
    exposed: list[int]  # the integer inputs that the caller can still write to


class Placement:
    """What a frame says about its tensors. Nothing is allocated before `realise`."""

    def __init__(self, plan: Plan, frame: pb.CallFrame, data: list[bytes]) -> None:
        self._plan, self._session, self._data = plan, frame.session, data
        self._regions = regions = frame.regions[:] or [0] * len(data)
        self._offered = bool(frame.result_regions)
        offers = frame.result_regions[:] or [0] * len(plan.results)
        if not len(data) == len(regions) == len(plan.inputs) or len(offers) != len(plan.results):
            raise InvalidArgument(
                f"the header has {len(plan.inputs)} inputs and {len(plan.results)} results, but the frame has "
                f"{len(data)} entries in data, {len(regions)} in regions and {len(offers)} in result_regions."
            )
        # A result goes over its input unless that came inline, in bytes that cannot be written to.
        self._homes = [n if n is not None and plan.inputs[n].nbytes > len(data[n]) else None for n in plan.overwrites]
        self._own_bytes = [
            slot.nbytes if home is None else 0 for slot, home in zip(plan.results, self._homes, strict=True)
        ]
        self._exposed = [n for n in plan.integer_inputs if regions[n]]
        self.result_regions = [
            offer if home is None else regions[home] for offer, home in zip(offers, self._homes, strict=True)
        ]
        self.nbytes = plan.input_bytes + sum(self._own_bytes) + sum(plan.inputs[n].nbytes for n in self._exposed)

    def missing_regions(self) -> list[int]:
        """The regions to ask the caller for, if it could take large results that way and has offered none."""
        if not self._session or self._offered or max(self._own_bytes, default=0) < LARGE_BYTES:
            return []
        return [size if size >= LARGE_BYTES else 0 for size in self._own_bytes]

    def streamed_bytes(self) -> int:
        """The size of the input whose region is still being filled."""
        if (place := self._plan.streamed_input) is None or not self._regions[place]:
            raise InvalidArgument("is_filling needs the input that a reply's streamed_input named, in a region.")
        return self._plan.inputs[place].nbytes

    def realise(self, memory: HostMemory, regions: Regions) -> Tensors:
        inputs, results, awaited = [], [], []
        for slot, inline, region in zip(self._plan.inputs, self._data, self._regions, strict=True):
            if inline or not slot.nbytes:
                inputs.append(slot.read(inline))
            elif region:
                inputs.append(regions.find(self._session, region, slot))
            else:
                inputs.append(memory.allocate(slot))
                awaited.append(inputs[-1])
        for slot, home, region in zip(self._plan.results, self._homes, self.result_regions, strict=True):
            if home is not None:
                results.append(inputs[home])
            else:
                results.append(regions.find(self._session, region, slot) if region else memory.allocate(slot))
        return Tensors(inputs, results, awaited, self._exposed)
