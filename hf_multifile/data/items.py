"""Items, and several of them in one array for each key."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

Item = dict[str, torch.Tensor]


class Joined:
    """Items end to end, as they were read. Our collators take them so, which spares a tensor for each row and key."""

    def __init__(self, columns: dict[str, np.ndarray], sizes: list[int]) -> None:
        self.columns, self.sizes = columns, sizes

    def __iter__(self) -> Iterator[Item]:
        items: list[Item] = [{} for _ in self.sizes]
        for key, column in self.columns.items():
            for item, row in zip(items, torch.from_numpy(column).split_with_sizes(self.sizes), strict=True):
                item[key] = row
        return iter(items)


Items = Joined | list[Any]


def keys_of(items: Items) -> Mapping[str, Any]:
    return items.columns if isinstance(items, Joined) else items[0]


def column_of(items: Items, key: str) -> tuple[torch.Tensor, list[int]]:
    """The items' values end to end, and how many each has."""
    if isinstance(items, Joined):
        return torch.from_numpy(items.columns[key]), items.sizes
    rows = [item[key] for item in items]
    if not isinstance(rows[0], torch.Tensor):  # rows of a datasets.Dataset
        rows = [torch.tensor(row, dtype=torch.int64) for row in rows]
    return torch.cat(rows), list(map(torch.Tensor.numel, rows))
