"""Plans the steps over the rows of any dataset, ours or not, and divides them in memory for those who store none."""

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hf_multifile.checks import require
from hf_multifile.data.arrays import blocks, joined, numbers_in
from hf_multifile.data.rows import Rows, served_table
from hf_multifile.data.table import Picked, Table
from hf_multifile.errors import printable
from hf_multifile.training.order import Order, OrderSettings, cuts_of_step, divide
from hf_multifile.utils import digest

_ROWS_AT_ONCE = 1 << 14  # of a permutation


class ForeignRows(Table):
    """Stands for a dataset that is not ours. It has no sources, and its picks are its row numbers."""

    def __init__(self, dataset: Any, has_lengths: bool) -> None:
        self.dataset, self.size, self.sources, self.names = dataset, len(dataset), [], []
        lengths = np.ascontiguousarray(self._lengths).tobytes() if has_lengths else b""
        self.key = self.fingerprint = digest(self.size, data=lengths)

    def picks(self, rows: np.ndarray, epoch: int = 0) -> np.ndarray:
        return rows

    def lengths(self, rows: np.ndarray) -> np.ndarray:
        return self._lengths[rows]

    @cached_property
    def _lengths(self) -> np.ndarray:
        dataset = self.dataset
        if hasattr(dataset, "lengths") or isinstance(dataset, np.ndarray):
            return np.asarray(getattr(dataset, "lengths", dataset))
        has_ids = isinstance(dataset, datasets.Dataset) and "input_ids" in dataset.column_names
        rule = "one with `lengths`, or a datasets.Dataset with input_ids, for batching="
        require(has_ids, "the dataset", rule, dataset)
        columns = [name for name in ("input_ids", "labels") if name in dataset.column_names]
        return np.concatenate(
            list(map(_longest_list, dataset.with_format("arrow").select_columns(columns).iter(10_000)))
        )


def table_for(dataset: Any, settings: OrderSettings) -> Table:
    return served_table(dataset) if isinstance(dataset, Rows) else ForeignRows(dataset, settings.batching is not None)


def order_of(table: Table, rows: range, settings: OrderSettings, draws_on: bool = True) -> Order:
    """Return the order of some consecutive rows, counted from the first. Unless it `draws_on`, no epoch has others."""

    def lengths(epoch: int) -> np.ndarray:
        if isinstance(table, ForeignRows):
            return table.lengths(slice(None))  # type: ignore[arg-type]
        picks = (table.picks(rows.start + numbers_in(block), epoch * draws_on) for block in blocks(len(rows)))
        longest = 1 << 30 if any(source.shell for source in table.sources) else table.longest
        return joined(map(partial(lengths_of_picks, table), picks), len(rows), longest)

    return settings.order(len(rows), lengths, partial(_name_row, table, rows.start))


def lengths_of_picks(table: Table, picks: np.ndarray) -> np.ndarray:
    return (
        Picked(table.sources, table.names, picks).lengths(np.arange(len(picks)))
        if table.sources
        else table.lengths(picks)
    )


class Plan:
    """Holds the order of each phase of a table, and computes the batches of an epoch as row numbers."""

    def __init__(self, table: Table, settings: OrderSettings) -> None:
        self.table, self.settings = table, settings
        self.phases = [(rows, order_of(table, rows, settings, draws_on=False)) for rows in table.phase_rows() if rows]
        self.steps = sum(order.steps for _, order in self.phases)

    def require_fit(self) -> None:
        for _, order in self.phases:
            order.require_fit()

    def batches(self, epoch: int, phase: int | None = None, only: Any = None) -> Iterator[list[np.ndarray]]:
        """Yield each step's batches on all ranks, of one phase or of all, and of the steps `only` or of all."""
        for rows, order in self.phases if phase is None else [self.phases[phase]]:
            steps, first, held = order.epoch(epoch), 0, np.empty(0, np.int64)
            for step in range(order.steps) if only is None else only:
                start, stop = steps.bounds[step : step + 2].tolist()
                if not first <= start <= stop <= first + len(held):
                    end = min(max(stop, start + _ROWS_AT_ONCE * (only is None)), steps.bounds.item(-1))
                    first, held = start, rows.start + steps.rows(np.arange(start, end))
                cuts = cuts_of_step(steps.bounds, steps.cuts, step)
                yield divide(held[start - first : stop - first], cuts, self.table.lengths, self.settings)


def _longest_list(table: pa.Table) -> np.ndarray:
    """Return the length of each row's longest list. Ignore scalar columns, such as a class label."""
    lists = [column for column in table.columns if hasattr(column.type, "value_type")]
    return np.max([pc.list_value_length(column).to_numpy() for column in lists], axis=0)


def _name_row(table: Table, first: int, nth: int) -> str:
    row, locate = first + nth, getattr(getattr(table, "dataset", None), "locate", None)
    if not (table.sources or locate):
        return f"Row {row}"
    file, line = locate(row)[0] if locate else table.portions(row)[0].locate()
    return f"Row {row} ({printable(file)}, line {line})"
