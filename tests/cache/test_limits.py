"""Limits on descriptors and memory hold. Each test runs in a process of its own."""

import os
import sys

import pytest
from helpers import write
from launch import forked

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's resource limits")]

MANY_FILES = """
import resource, torch
from helpers import number_tokenizer, pieces, write
from hf_multifile import MultiFileDataset
from hf_multifile.reading import slices

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    slices.PART_BYTES = 1500
    for n in range(600):
        write(f"c/{n}.txt", f"{5 + n // 50} {5 + n % 50}")
    dataset = MultiFileDataset("c", number_tokenizer(), 3, token_cache_dir="cache")
    assert len(dataset) == 600 and len(pieces("cache")) > 300
    for context, count in ((None, 0), ("fork", 2), ("spawn", 1)):
        workers = {"num_workers": count, "multiprocessing_context": context}
        loader = torch.utils.data.DataLoader(dataset, 50, shuffle=True, collate_fn=dataset.collator(), **workers)
        served = [row for batch in loader for row in batch["input_ids"].tolist()]
        assert served != sorted(served) == [[5 + n // 50, 5 + n % 50, 1] for n in range(600)]
"""

MEMORY = """
import re, resource, pytest
from helpers import GPT2, real_tokenizer, write
from hf_multifile import BadRecordError, MultiFileDataset

tokenizer = real_tokenizer(GPT2)
len(MultiFileDataset(write("warm.txt", "a b"), tokenizer, 2))
used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
resource.setrlimit(resource.RLIMIT_DATA, (used + (1000 << 20),) * 2)

write("long.txt", b"one two three words " * 2_500_000)
for sample_by in ("line", "document"):
    assert MultiFileDataset("long.txt", tokenizer, 1024, sample_by=sample_by, num_proc=2).report.tokens == 10_000_001
write("long.txt", b"first line\\n" + b"a" * (90 << 20))
for sample_by, message in (("line", "line 2: the record is over the limit"), ("document", "line 2: .* cut safely")):
    with pytest.raises(BadRecordError, match=message):
        len(MultiFileDataset("long.txt", tokenizer, 1024, sample_by=sample_by, num_proc=2))
write("long.jsonl", b'{"text": "a"}\\n{"text": "' + b"a" * (3 << 20) + b'"}')
with pytest.raises(BadRecordError, match="long.jsonl, line 2: .* cut safely"):
    len(MultiFileDataset("long.jsonl", tokenizer, 1024))
"""


PARQUET = """
import re, pyarrow as pa, pyarrow.parquet as pq
from helpers import number_tokenizer, write
from hf_multifile import MultiFileDataset
from hf_multifile.cache.tokenize import PieceBuilder

def megabytes(name):
    return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

schema = pa.schema({"text": pa.string()})
with pq.ParquetWriter("long.parquet", schema) as writer:
    for group in range(30):
        writer.write_table(pa.table({"text": [f"{group} {row} " + "5 " * 750_000 for row in range(10)]}))
shared = pa.DictionaryArray.from_arrays([0] * 256, ["5 " * 2_000_000])
pq.write_table(pa.table({"text": shared}), "shared.parquet", compression="zstd", store_schema=False)

texts = PieceBuilder.texts
PieceBuilder.texts = lambda *args: [text[:9] for text in texts(*args)]  # only reading is under test
before = megabytes("VmRSS")
open("/proc/self/clear_refs", "w").write("5")
for name, documents in ("long.parquet", 300), ("shared.parquet", 256):
    assert MultiFileDataset(name, number_tokenizer(), 2).report.documents == documents
assert megabytes("VmHWM") - before < 300
"""


def test_long_values_in_parquet_are_not_all_held():
    forked(write("script.py", PARQUET))


def test_600_files_under_128_descriptors():
    forked(write(os.path.abspath("script.py"), MANY_FILES), timeout=200)  # a spawned worker imports it by this path


def test_long_lines_under_a_memory_cap():
    forked(write("script.py", MEMORY))
