"""Serves our datasets to `datasets.load_dataset("hf_multifile", ...)`, through a thin builder.

datasets patches `open`, `Path` and `os.path` in this module and in those that it imports relatively. So it does no file
work, and its imports are absolute.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch

from hf_multifile.checks import checked, strict
from hf_multifile.compat import data_files_as_written
from hf_multifile.data.datasets import MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset
from hf_multifile.data.leaks import require_unseen
from hf_multifile.data.rows import Rows, is_customized, table_of
from hf_multifile.options import FileOptions
from hf_multifile.reading.files import is_absolute
from hf_multifile.utils import digest

_SHARDS = 64  # datasets divides these among its processes and ranks
_TABLE_ROWS = 256
_OWN_ARGUMENTS = ("cache_dir", "dataset_name", "hash", "base_path", "features", "token", "writer_batch_size")


class MultiFileBuilder(datasets.ArrowBasedBuilder):
    """Serves `load_dataset`. It takes `tokenizer`, `block_size` and any option of `MultiFileDataset`.

    `max_length` in place of `block_size` gives pairs, or with `chat=True` conversations.
    `data_files` and `target_files` may be dicts of splits, and a split may be one of our datasets.
    """

    def __init__(self, data_files: Any = None, *, data_dir: Any = None, **options: Any) -> None:
        own = {name: options.pop(name) for name in _OWN_ARGUMENTS if name in options}
        for name in ("config_name", "info", "config_id"):
            options.pop(name, None)
        if own.get("token") is not None:
            options["storage_options"] = _with_token(options.get("storage_options"), own["token"])
        splits = _splits(_below(data_dir, data_files_as_written(data_files)))
        targets = _splits(options.pop("target_files", None))
        if splits.get("train", "") is None:
            raise ValueError('hf_multifile needs data_files, such as data_files="corpus/*.txt".')
        is_chat = checked("chat", options.pop("chat", False), bool)
        if is_chat and any(targets.values()):
            raise ValueError("target_files are for pairs, so they do not go with chat=True.")
        self.rows: dict[str, Rows] = {}
        for split, files in splits.items():
            if isinstance(files, Rows):
                self.rows[split] = files
            elif is_chat:
                self.rows[split] = MultiFileChatDataset(files, **options)
            elif "max_length" in options:
                self.rows[split] = MultiFilePairDataset(files, target_files=targets.get(split), **options)
            else:
                self.rows[split] = MultiFileDataset(files, **options)
        if "train" in self.rows:
            others = {split: table_of(rows) for split, rows in self.rows.items() if split != "train"}
            require_unseen(table_of(self.rows["train"]), others)
        super().__init__(config_name=digest([(split, self._key(rows)) for split, rows in self.rows.items()]), **own)

    def _key(self, rows: Rows) -> str:
        """Return the key of the Arrow copy, by content and tokenizer. datasets would go by paths and times."""
        key = digest(rows.fingerprint, [corpus.specials for corpus in table_of(rows).corpora])  # these decide the masks
        if is_customized(rows):  # only the items show what a subclass does
            for row in range(len(rows)):
                key = digest(key, {name: np.asarray(cell).tolist() for name, cell in _columns(rows, row).items()})
        return key

    def _info(self) -> datasets.DatasetInfo:
        first = {name: value for rows in self.rows.values() for name, value in _columns(rows, 0).items()}
        schema = pa.schema({name: _arrow_type(first[name]) for name in sorted(first)})
        return datasets.DatasetInfo(features=datasets.Features.from_arrow_schema(schema))

    def _split_generators(self, dl_manager: Any) -> list[datasets.SplitGenerator]:
        generators = []
        for split, rows in self.rows.items():
            step = -(-len(rows) // _SHARDS)
            shards = [(start, min(start + step, len(rows))) for start in range(0, len(rows), step)]
            generators.append(datasets.SplitGenerator(split, {"split": split, "shards": shards}))
        return generators

    def _generate_tables(self, split: str, shards: list[tuple[int, int]]) -> Iterator[tuple[int, pa.Table]]:
        for first, stop in shards:
            for start in range(first, stop, _TABLE_ROWS):
                items = [_columns(self.rows[split], row) for row in range(start, min(start + _TABLE_ROWS, stop))]
                schema = self.info.features.arrow_schema
                yield start, pa.table({name: [item.get(name) for item in items] for name in schema.names}, schema)


class _StreamingBuilder(MultiFileBuilder):
    def _key(self, rows: Rows) -> str:
        """Return a key that reads no item, since no copy is made. It differs from a copy's, whose columns may too."""
        return f"{rows.fingerprint} streaming"


@strict
def to_hf_dataset(dataset: Any, *, streaming: bool = False, num_proc: int | None = None, cache_dir: Any = None) -> Any:
    """Convert any of our map-style datasets to a `datasets.Dataset`. It makes an Arrow copy, unless `streaming`."""
    if not isinstance(dataset, Rows):
        raise TypeError(f"to_hf_dataset takes a map-style dataset of hf_multifile, but got {type(dataset).__name__}.")
    if streaming:
        return _StreamingBuilder({"train": dataset}, cache_dir=cache_dir).as_streaming_dataset("train")
    builder = MultiFileBuilder({"train": dataset}, cache_dir=cache_dir)
    builder.download_and_prepare(num_proc=num_proc)
    return builder.as_dataset("train")


def _columns(rows: Rows, row: int) -> dict[str, Any]:
    """Return a row's values for the Arrow table, by column."""
    item = {name: _cell(value) for name, value in rows[row].items()}
    if "position_ids" in item:  # TRL reads the documents' lengths, not their positions
        starts = np.flatnonzero(np.asarray(item["position_ids"]) == 0)
        item["seq_lengths"] = np.diff(starts, append=len(item["position_ids"])).astype(np.int32)
    return item


def _cell(value: Any) -> Any:
    """Convert a value of an item for Arrow, which is fastest with flat arrays. A subclass may add any type."""
    if not isinstance(value, torch.Tensor | np.ndarray):
        return value
    array = np.asarray(value)
    return array if array.ndim == 1 else array.tolist()


def _arrow_type(cell: Any) -> pa.DataType:
    is_ids = isinstance(cell, np.ndarray) and cell.dtype.kind in "iu"
    return pa.list_(pa.int32()) if is_ids else pa.array([cell]).type


def _with_token(storage_options: Any, token: str | bool) -> dict[str, Any]:
    options = FileOptions(storage_options=storage_options).storage_options or {}
    assert isinstance(options, Mapping)
    return {**options, "hf": {**options.get("hf", {}), "token": token}}


def _splits(files: Any) -> dict[str, Any]:
    return {str(split): value for split, value in files.items()} if isinstance(files, Mapping) else {"train": files}


def _below(data_dir: Any, data_files: Any) -> Any:
    """Return `data_files` with its relative patterns below `data_dir`. If only one of them is given, return that."""
    if data_dir is None or data_files is None:
        return data_dir if data_files is None else data_files
    splits = {}
    for split, files in _splits(data_files).items():
        patterns = files if isinstance(files, list | tuple) else [files]
        splits[split] = [each if is_absolute(str(each)) else f"{data_dir}/{each}" for each in patterns]
    return splits
