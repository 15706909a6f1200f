"""Chat rows: causal or packed rows whose labels are the scored stretches alone."""

import numpy as np
import torch

from hf_multifile.data.items import Item


def chat_labels(ids: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """`edges` are the start and stop of each scored stretch. Nothing predicts the first token."""
    labels = np.full(len(ids), -100)
    for start, stop in edges.reshape(-1, 2).tolist():
        labels[start:stop] = ids[start:stop]
    labels[0] = -100
    return labels


def chat_item(conversations: list[tuple[np.ndarray, np.ndarray]], is_packed: bool) -> Item:
    """Of the ids and edges of each conversation in a row."""
    arrays = {
        "input_ids": [ids for ids, _ in conversations],
        "labels": [chat_labels(ids, edges) for ids, edges in conversations],
        **({"position_ids": [np.arange(len(ids)) for ids, _ in conversations]} if is_packed else {}),
    }
    return {name: torch.from_numpy(np.concatenate(parts)) for name, parts in arrays.items()}
