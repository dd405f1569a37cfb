"""The ranks that have run out of batches, as under PyTorch's `Join`. Plain bookkeeping, which outlasts rounds."""

from collections.abc import Mapping

from lossd.protos import lossd_pb2 as pb


class Joins:
    """A call says how many `rejoins` its rank has made, so that a slow rank's cannot undo a quick one's next join."""

    def __init__(self) -> None:
        self.rejoins = 0
        self._clear()

    def _clear(self) -> None:
        self.ranks: set[int] = set()
        self.divides_by_active_ranks = False
        # Of the job, so that no other can step without those ranks.
        self._writers: dict[int, int] = {}
        self._world_size = 0

    def admits(self, ticket: pb.Ticket) -> bool:
        is_same_rank = self._writers.get(ticket.rank, ticket.writer) == ticket.writer
        return is_same_rank and self._world_size in (0, ticket.world_size)

    def is_news(self, ticket: pb.Ticket, rejoins: int) -> bool:
        """False for a join that was sent again, or that another rank's rejoin has overtaken."""
        return rejoins >= self.rejoins and not (ticket.rank in self.ranks and self.admits(ticket))

    def join(self, ticket: pb.Ticket, *, divide_by_active_ranks: bool) -> None:
        self.ranks.add(ticket.rank)
        self._writers[ticket.rank], self._world_size = ticket.writer, ticket.world_size
        self.divides_by_active_ranks = divide_by_active_ranks

    def carry(self, writers: Mapping[int, int]) -> None:
        """Those of a round that ends."""
        if self.ranks:
            self._writers.update(writers)

    def rejoin(self, rejoins: int) -> None:
        if rejoins >= self.rejoins:
            self.rejoins = rejoins + 1
            self._clear()
