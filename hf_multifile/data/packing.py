"""Packs whole documents into rows, as many as fit.

This is best-fit decreasing in nearly linear time: spans of equal size, and bins with equal room, are handled together.
"""

from bisect import bisect_left, insort

import numpy as np

from hf_multifile.data.arrays import narrow_type, ranks_from_largest, value_counts


def best_fit(sizes: np.ndarray, capacity: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of `sizes` bin by bin, and where each bin starts among them, both in a narrow type."""
    first_bin, bins, had, gets = _moves(sizes, capacity)
    # Each move adds to the counts of a range of bins, so two running sums turn its two ends into the bounds.
    bounds = np.zeros((first_bin + bins).max() + 2, narrow_type(len(sizes)))
    np.add.at(bounds, first_bin + 1, gets.astype(bounds.dtype))
    np.subtract.at(bounds, first_bin + bins + 1, gets.astype(bounds.dtype))
    bounds = np.cumsum(bounds, dtype=bounds.dtype, out=bounds)[:-1]
    np.cumsum(bounds, dtype=bounds.dtype, out=bounds)
    order, first_rank = np.empty(len(sizes), bounds.dtype), np.cumsum(bins * gets) - bins * gets
    for spans, ranks in ranks_from_largest(sizes):
        move = first_rank.searchsorted(ranks, "right") - 1
        nth_bin, nth_span = np.divmod(ranks - first_rank[move], gets[move])
        order[bounds[first_bin[move] + nth_bin] + had[move] + nth_span] = spans
    return order, bounds


def _moves(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Plan the packing as moves, each of which puts the next largest spans into consecutive bins with equal room.

    Return four arrays: a move's first bin, its number of bins, and how many spans each bin had and gets.
    """
    kinds, counts = value_counts(sizes)
    open_bins: dict[int, list[tuple[int, int, int]]] = {}  # room -> (first bin, bins, spans in each)
    rooms: list[int] = []
    moves: list[int] = []
    total = 0
    for size, left in zip(kinds[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            at = bisect_left(rooms, size)
            if at == len(rooms):
                room, first, bins, held = capacity, total, -(-left // (capacity // size)), 0
                total += bins
            else:
                room = rooms[at]
                first, bins, held = open_bins[room].pop()
                if not open_bins[room]:
                    del open_bins[rooms.pop(at)]
            # The bin that fits best goes on fitting best until it has no room for this size.
            each = min(room // size, left)
            used = min(bins, left // each)
            moves += first, used, held, each
            left -= used * each
            for rest, group in (
                (room, (first + used, bins - used, held)),
                (room - each * size, (first, used, held + each)),
            ):
                if rest and group[1]:
                    if rest not in open_bins:
                        insort(rooms, rest)
                    open_bins.setdefault(rest, []).append(group)
    return np.array(moves, np.int64).reshape(-1, 4).T
