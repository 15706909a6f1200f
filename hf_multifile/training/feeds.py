"""What the callback finds in a dataloader: a stream of ours, one of our datasets, or someone else's."""

from typing import Any, NamedTuple

from transformers.trainer_utils import has_length

from hf_multifile.compat import wrapped
from hf_multifile.data.base import Rows
from hf_multifile.data.stream import RowStream, StreamReader
from hf_multifile.training.loaders import Dealer
from hf_multifile.training.orders.base import Facts, fixed_size_facts
from hf_multifile.training.orders.stream import StreamOrder


class Feed(NamedTuple):
    batch_rows: int  # in one batch of each rank
    facts: Facts  # about the order, for a resume; none for someone else's dataset
    dataset: Rows | None = None
    stream: StreamReader | None = None


def feed_of(loader: Any, args: Any) -> Feed:
    batch_rows = getattr(loader, "total_batch_size", None) or args.train_batch_size * args.world_size
    sampler = getattr(loader, "batch_sampler", None)
    order = sampler.order if isinstance(sampler, Dealer) else None
    if isinstance(order, StreamOrder):
        return Feed(batch_rows, order.identity(), stream=order.reader)
    facts = order.identity() if order else fixed_size_facts(batch_rows * args.gradient_accumulation_steps)
    for layer in wrapped(loader, "dataset"):
        if isinstance(layer, Rows):
            return Feed(batch_rows, facts, dataset=layer)
        if isinstance(layer, RowStream):  # a wrapper may have given it an end
            return Feed(batch_rows, facts, stream=None if has_length(loader) else StreamReader(layer))
    return Feed(batch_rows, {})
