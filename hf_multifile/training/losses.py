"""Computes the loss of each target token, and sums those losses by source and by document."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from accelerate.utils import gather_object
from transformers.trainer_pt_utils import LabelSmoother

from hf_multifile.data.arrays import ROW_BITS
from hf_multifile.data.rows import Rows, decode, is_customized, table_of
from hf_multifile.data.table import Table
from hf_multifile.errors import encodable

# For `loss_by_source`, a training batch holds each row's source, and each label's row. The model gets neither.
SOURCES, LABEL_ROWS = "sources_of_rows", "rows_of_labels"
NO_LOGITS = "{} needs logits for every label, and the model returned none. Turn off its fused loss, such as Liger's."
LINE_COLUMNS = pa.schema(
    {
        "row": "int64",
        "source": "string",
        "file": "string",
        "line": "int64",
        "tokens": "int64",
        "loss": "float64",
        "text": "string",
    }
)

_CPU_BLOCK, _DEVICE_BLOCK = 1 << 18, 1 << 25  # logits at a time: few enough for a core's cache, or for few launches
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")


@dataclass
class Smoother(LabelSmoother):
    """Smooths labels, and shifts them if the rows need it.

    The Trainer decides that by the name of the model's class, which a subclass, `torch.compile` and FSDP2 change.
    """

    shifts: bool = False

    def __call__(self, model_output: Any, labels: Any, shift_labels: bool = False, **options: Any) -> torch.Tensor:
        return super().__call__(model_output, labels, self.shifts, **options)


class Scores(NamedTuple):
    """Holds a batch's targets, and their cross-entropy with nothing added or smoothed, in the shape of its labels."""

    targets: np.ndarray  # -100 where nothing is scored
    losses: np.ndarray  # 0 there


class Scorer:
    """Scores a batch's labels by the logits of the model's last forward pass, as soon as that returns them."""

    def __init__(self, labels: torch.Tensor, shifts: bool) -> None:
        self._labels, self._shift = labels, int(shifts)
        self._losses: torch.Tensor | None = None

    def watching(self, model: torch.nn.Module) -> contextlib.AbstractContextManager:
        return model.register_forward_hook(self._score)

    def result(self) -> Scores | None:
        """Return the scores, or None if the model returned no logits for these labels."""
        if self._losses is None:
            return None
        targets = self._labels.cpu().numpy().copy()
        targets[:, : self._shift] = -100
        return Scores(targets, self._losses.cpu().double().numpy())

    @torch.no_grad()
    def _score(self, model: Any, inputs: Any, output: Any) -> None:
        logits = output.get("logits") if isinstance(output, dict) else None
        if not torch.is_tensor(logits) or logits.dim() != 3 or logits.shape[:2] != self._labels.shape:
            return
        if self._labels.max() >= logits.shape[-1]:  # a model of the user's may mean something else by "logits"
            return
        predicted = torch.nn.functional.pad(self._labels.to(logits.device), (-self._shift, self._shift), value=-100)
        # In blocks, since the logits may fill the memory.
        size = max((_CPU_BLOCK if logits.is_cpu else _DEVICE_BLOCK) // logits.shape[-1], torch.get_num_threads())
        blocks = zip(logits.flatten(0, 1).split(size), predicted.flatten().split(size), strict=True)
        losses = [torch.nn.functional.cross_entropy(block.float(), ids, reduction="none") for block, ids in blocks]
        self._losses = torch.cat(losses).view_as(predicted).roll(self._shift, 1)


class SourceLosses:
    """Sums the loss and counts the targets of each source of a mix."""

    def __init__(self) -> None:
        self._losses: Any = Counter()  # of floats
        self._targets: Counter = Counter()
        self.begin_step()

    def begin_step(self) -> None:
        self._before_step = self._losses.copy(), self._targets.copy()

    def undo_step(self) -> None:
        """Forget the batches of this step, which will run again."""
        self._losses, self._targets = (counter.copy() for counter in self._before_step)

    def add(self, scores: Scores, label_rows: torch.Tensor, sources: list[str]) -> None:
        """Add a batch, given each row's source and what `rows_of_labels` returns."""
        is_target = scores.targets != -100
        rows = label_rows.cpu().numpy()[is_target]
        sums = np.bincount(rows, scores.losses[is_target]), np.bincount(rows)
        for source, loss, targets in zip(sources, *sums, strict=False):
            self._losses[source] += float(loss)
            self._targets[source] += int(targets)

    def take_means(self) -> dict[str, float]:
        """Return the mean over all ranks for each source that had targets, and start anew. Every rank calls it."""
        losses, targets = sum_over_ranks(self._losses), sum_over_ranks(self._targets)
        self._losses, self._targets = Counter(), Counter()
        return {name: losses[name] / count for name, count in sorted(targets.items()) if count}


def sum_over_ranks(own: Counter) -> Counter:
    total: Counter = Counter()
    for each in gather_object([own]):
        total.update(each)  # unlike `+`, it keeps a sum that is NaN
    return total


def with_sources(table: Table, rows: np.ndarray, batch: Any) -> Any:
    """Add to a training batch of a mix what `SourceLosses.add` needs."""
    label_rows = rows_of_labels(table, rows, batch["labels"].shape) if "labels" in batch else None
    if label_rows is None:
        raise ValueError("loss_by_source needs a row of labels for each row. Use the dataset's collator().")
    return {**batch, SOURCES: sources_of(table, rows), LABEL_ROWS: label_rows}


def sources_of(table: Table, rows: np.ndarray) -> list[Any]:
    return [table.names[at] for at in (table.picks(rows) >> ROW_BITS).tolist()]


def rows_of_labels(table: Table, rows: np.ndarray, shape: tuple[int, ...]) -> torch.Tensor | None:
    """Return, for each of a batch's labels, the place of its row among `rows`, or None if that cannot be told."""
    if len(shape) == 2 and shape[0] == len(rows):
        return torch.arange(len(rows))[:, None].repeat(1, shape[1])
    if len(shape) != 2 or shape[0] != 1:
        return None
    starts = np.cumsum(table.lengths(rows[:-1]))  # it is flattened
    return torch.from_numpy(starts.searchsorted(np.arange(shape[1]), "right"))[None]


def lines_of_row(dataset: Rows, row: int, scores: Scores) -> Iterator[tuple]:
    """Yield the values of `LINE_COLUMNS` after "row", for each document in a row that has these scores."""
    table = table_of(dataset)
    portions, columns = table.portions(row), table.read(np.array([row]))
    lengths = np.array([portion.length for portion in portions], np.int64)
    if len(portions) > 1 and is_customized(dataset) and len(dataset[row]["input_ids"]) != lengths.sum():
        raise ValueError("loss_by_line cannot find the documents in a row whose length your __getitem__ changes.")
    parts = (np.split(values, lengths.cumsum()[:-1]) for values in (*scores, columns["input_ids"][0]))
    for portion, targets, losses, ids in zip(portions, *parts, strict=False):
        tokenizers, (file, line) = portion.documents.corpus.tokenizers, portion.locate(precise=True)
        text, tokens = decode(tokenizers[0], ids.tolist()), int(np.count_nonzero(targets != -100))
        if table.kind.has_target_text:
            text += f"\t{decode(tokenizers[-1], columns['labels'][0].tolist())}"
        yield portion.source, encodable(file), line, tokens, losses.sum() / tokens if tokens else None, text


def bytes_of_ids(tokenizer: Any) -> np.ndarray | None:
    """Return how many UTF-8 bytes each id stands for, with 0 for a special token, or None if ids stand for no bytes."""
    sample = tokenizer("a b é", add_special_tokens=False)["input_ids"]
    spelling, vocabulary = "".join(map(str, tokenizer.convert_ids_to_tokens(sample))), tokenizer.get_vocab()
    if "Ġ" in spelling or "Ã©" in spelling:  # each byte is written as one character
        sizes = list(map(len, vocabulary))
    elif "▁" in spelling or (" " in spelling and tokenizer.is_fast):  # tokens are text; SentencePiece's space is ▁
        sizes = [1 if _BYTE_TOKEN.fullmatch(token) else len(token.replace("▁", " ").encode()) for token in vocabulary]
    else:
        return None
    result = np.zeros(max(len(tokenizer), max(vocabulary.values()) + 1), np.int64)
    result[list(vocabulary.values())] = sizes
    for id_, token in getattr(tokenizer, "added_tokens_decoder", {}).items():
        result[id_] = 0 if token.special else len(token.content.replace("▁", " ").encode())
    result[tokenizer.all_special_ids] = 0
    return result
