"""Where a call's tensors lie: small ones in the frame, large ones in shared regions or else in chunks."""

from collections.abc import Iterator

from lossd.client._arrays import PART_BYTES, copy_in_order, copy_into, little_endian_bytes
from lossd.protos.errors import TooLarge
from lossd.protos.framing import LARGE_BYTES, Fields
from lossd.protos.tensors import Array, Slot

from .connection import Connection
from .mappings import Region
from .regions import SharedMemorySession


class Payload:
    """Once it is staged, its exchange's lock guards it."""

    def __init__(self, connection: Connection, header: bytes, timeout: float) -> None:
        self._connection, self._header, self._timeout = connection, header, timeout
        self.fields: Fields = {"header": header}  # of the call's frame
        self.chunked: list[Array] = []
        self._session: SharedMemorySession | None = None  # the one that the frame names
        self._regions: dict[int, tuple[Array, Region]] = {}
        self._originals: list[Array] = []  # the inputs in regions, if the caller keeps them unchanged
        self.filling: Iterator[int] | None = None  # copies the streamed input, and yields the bytes done so far

    def stage(self, arrays: list[Array], *, copy: bool) -> None:
        nbytes = sum([array.nbytes for array in arrays])
        session = self._connection.session(self._timeout, verify=nbytes >= LARGE_BYTES)
        if session and nbytes <= session.memory_limit:  # or it is refused, and better before a copy
            self._session, self.fields["session"] = session, session.token
        self.fields["data"] = [little_endian_bytes(each) if each.nbytes < LARGE_BYTES else b"" for each in arrays]
        if nbytes >= LARGE_BYTES:
            streamed = session.streamed_inputs.get(self._header) if session and not copy else None
            regions = [
                self._stage_large(each, copy, place == streamed) if each.nbytes >= LARGE_BYTES else 0
                for place, each in enumerate(arrays)
            ]
            if self._regions:
                self.fields["regions"] = regions
                self._originals = [] if copy else [each for each in arrays if each.nbytes >= LARGE_BYTES]
        if session and (sizes := session.result_sizes.get(self._header)):
            self._offer_result_regions(sizes)

    def _stage_large(self, array: Array, copy: bool, is_streamed: bool) -> int:
        """Returns its region's id, or 0 if it goes in chunks."""
        is_busy = self._connection.is_busy
        if not copy and self._session and (taken := self._session.holding(array)):
            self._regions[taken[1].id] = taken
            return taken[1].id
        if not (region_id := self._take_region(array.nbytes, for_result=False)):
            self.chunked.append(copy_into(self._allocate(array.nbytes), array, is_busy) if copy else array)
        elif is_streamed and array.nbytes >= 2 * PART_BYTES:
            self.filling, self.fields["is_filling"] = copy_in_order(self._regions[region_id][0], array), True
        else:
            copy_into(self._regions[region_id][0], array, is_busy)
        return region_id

    def note_streamed_input(self, place: int) -> None:
        if self._session:
            self._session.remember_streamed_input(self._header, place)

    def add_result_regions(self, sizes: list[int]) -> None:
        """Those that the server has asked for."""
        if self._session:
            self._session.remember_result_sizes(self._header, sizes)
        self._offer_result_regions(sizes)

    def _offer_result_regions(self, sizes: list[int]) -> None:
        session = self._connection.session(self._timeout, verify=True)
        if not self._regions and session:  # the call has none yet, so it can move to a new session
            self._session, self.fields["session"] = session, session.token
        usable = session is self._session
        self.fields["result_regions"] = [
            self._take_region(size, for_result=True) if size and usable else 0 for size in sizes
        ]

    def large_result(self, slot: Slot, region_id: int) -> Array:
        """The result in that region, or without one an array for chunks to fill."""
        if not region_id:
            return slot.over(self._allocate(slot.nbytes))
        lent, region = self._regions[region_id]
        region.hold_result(lent)
        return slot.over(lent)

    def spoil_regions(self) -> None:
        """The server may still write to them, so no other call may have them."""
        for _, region in self._regions.values():
            region.reusable = False

    def leave_shared_memory(self) -> bool:
        """Let the stream carry the tensors. False if regions held the only copy."""
        if "regions" in self.fields:
            if not self._originals:
                return False
            self.chunked = self._originals
        self.fields = {name: value for name, value in self.fields.items() if name in ("header", "data", "sequel")}
        self._session, self._regions = None, {}
        return True

    def release(self) -> None:
        self.fields, self.chunked, self._regions, self._originals = {}, [], {}, []
        self.filling = None

    def _take_region(self, nbytes: int, *, for_result: bool) -> int:
        taken = self._session.take(nbytes, for_result=for_result) if self._session else None
        if taken is None:
            return 0
        self._regions[taken[1].id] = taken
        return taken[1].id

    def _allocate(self, nbytes: int) -> Array:
        try:
            return self._connection.pool.take(nbytes)[0]
        except MemoryError:
            raise TooLarge(f"the client has no memory for a tensor of {nbytes} bytes.") from None
