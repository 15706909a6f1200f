"""Batches of a stream, in one endless epoch."""

from hf_multifile.data.stream import RowStream, StreamReader
from hf_multifile.training.orders.base import DataOrder, Facts, Team, fixed_size_facts


class StreamOrder(DataOrder):
    count = None

    def __init__(self, reader: StreamReader, batch_size: int, team: Team) -> None:
        self.reader, self.batch_size, self.team = reader, batch_size, team

    def batch(self, epoch: int, index: int) -> list[int]:
        return [self.reader.row_at(at) for at in range(index * self.batch_size, (index + 1) * self.batch_size)]

    def identity(self) -> Facts:
        return fixed_size_facts(self.batch_size * self.team.batches) | stream_facts(self.reader.stream)


def stream_facts(stream: RowStream, workers: int = 1) -> Facts:
    """`workers` iterate over the stream, each for batches of its own."""
    pools = {"min_pool_size": stream.min_pool_size, "pool_size": stream.pool_size}
    return {"stream_seed": stream.seed, **pools, "dataloader_num_workers": workers}
