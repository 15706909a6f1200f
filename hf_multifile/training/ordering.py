"""The choice of a data order, from the dataset, the training arguments and `batching`."""

import dataclasses
from typing import Any

import numpy as np

from hf_multifile.checks import require
from hf_multifile.data.stream import RowStream, StreamReader
from hf_multifile.training.batching import Batching
from hf_multifile.training.orders.base import DataOrder, Team
from hf_multifile.training.orders.budget import BudgetOrder
from hf_multifile.training.orders.fixed import FixedOrder
from hf_multifile.training.orders.stream import StreamOrder


def training_order(
    dataset: Any,
    batching: Batching | None,
    batch_size: int,
    team: Team,
    seed: int,
    drop_last: bool,
    shuffle: bool = True,
) -> tuple[Any, DataOrder]:
    """A map-style dataset, and the order of its rows. `shuffle` counts only without `batching`, which has its own."""
    if isinstance(dataset, RowStream):
        require(batching is None, "batching", "left out for a stream, whose rows have one size", batching)
        reader = StreamReader(dataset)
        return reader.rows, StreamOrder(reader, batch_size, team)
    if batching is None:
        return dataset, FixedOrder(len(dataset), batch_size, team, seed if shuffle else None, drop_last)
    batching = dataclasses.replace(_limited(batching, batch_size), drop_last=batching.drop_last or drop_last)
    return dataset, BudgetOrder(_lengths(dataset), batching, team, seed)


def evaluation_order(dataset: Any, batching: Batching | None, batch_size: int, ranks: int, seed: int) -> DataOrder:
    """It drops no row, and a row over the budget is a batch of its own."""
    if batching is None:
        return FixedOrder(len(dataset), batch_size, Team(ranks), None)
    batching = dataclasses.replace(_limited(batching, batch_size), drop_last=False)
    lengths = np.minimum(_lengths(dataset), int(batching.max_tokens or np.iinfo(np.int64).max))
    order = BudgetOrder(lengths, batching, Team(), seed, training=False)
    order.team = Team(ranks)  # the count need not suit the ranks, since fillers even them out
    return order


def _limited(batching: Batching, batch_size: int) -> Batching:
    return batching if batching.has_limit else dataclasses.replace(batching, max_rows=batch_size)


def _lengths(dataset: Any) -> np.ndarray:
    require(hasattr(dataset, "lengths"), "the dataset", "one with `lengths`, for batching=", type(dataset))
    return np.asarray(dataset.lengths)
