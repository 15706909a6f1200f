"""Chunkings: which spans of the layout form a row."""

from hf_multifile.data.chunkings.base import Chunking
from hf_multifile.data.chunkings.concat import Concat
from hf_multifile.data.chunkings.pack import Pack
from hf_multifile.data.chunkings.windows import Split, Truncate

CHUNKINGS: dict[str, type[Chunking]] = {"concat": Concat, "split": Split, "truncate": Truncate, "pack": Pack}
