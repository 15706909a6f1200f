"""The memos of 0.3.0 are taken over where they are right. tests/release has caches that releases have made."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import jsonl, rows, tied_unigram, write
from samples import read

from hf_multifile import MultiFileDataset
from hf_multifile.cache import migrate, tasks
from hf_multifile.reading import parquet, text
from hf_multifile.reading.reader import PartReader


@pytest.fixture
def as_0_3(monkeypatch):
    """Return a patch under which memos get the keys of 0.3.0, for files without `field`, `exclude` or a template."""
    with monkeypatch.context() as patch:
        key_of = tasks.key_of
        patch.setattr(tasks, "key_of", lambda settings, *others: key_of(settings[:8], *others))
        yield patch


def test_a_right_memo_saves_reading_the_file(tok, as_0_3, monkeypatch):
    read(write("a.jsonl", jsonl([[5], [6]])), tok).prepare()
    as_0_3.undo()
    monkeypatch.setattr(PartReader, "read_files", lambda *arguments: pytest.fail("read again"))
    assert rows(read("a.jsonl", tok)) == [[5], [6]]


def test_of_files_that_may_be_misread_only_the_misread_are_tokenized_again(tok, as_0_3):
    write("a.txt", "5\n\ufeff6\n"), write("b.txt", "7\n")
    as_0_3.setattr(text, "without_boms", bytes)
    assert rows(read("?.txt", tok)) != [[5], [6], [7]]
    as_0_3.undo()
    assert (rows(dataset := read("?.txt", tok)), dataset.report.files_tokenized) == ([[5], [6], [7]], 1)


def test_a_filter_that_compared_a_column_of_json_with_its_quotes_is_applied_again(tok, as_0_3):
    kind = pa.field(
        "lang", pa.string(), metadata={"ARROW:extension:name": "arrow.json", "ARROW:extension:metadata": ""}
    )
    schema = pa.schema([("text", pa.string()), kind])
    pq.write_table(pa.table([["5", "6", "7"], ['"de"', '"en"', '"fr"']], schema=schema), "a.parquet")
    as_0_3.setattr(parquet, "_find_columns_with_json", lambda *arguments: None)
    assert len(read("a.parquet", tok, filters="lang!=en")) == 3
    as_0_3.undo()
    assert rows(read("a.parquet", tok, filters="lang!=en")) == [[5], [7]]


def test_a_slower_rank_keeps_what_another_has_made_again(cache, monkeypatch):
    def while_the_other_finishes(*args, real=migrate.pieces_in):
        marker.touch()
        return real(*args)

    MultiFileDataset(write("a.txt", "word word"), tied_unigram(), 2).prepare()
    (marker,) = cache.glob("v1/*/checked")
    marker.unlink()
    monkeypatch.setattr(migrate, "pieces_in", while_the_other_finishes)
    assert MultiFileDataset("a.txt", tied_unigram(), 2).report.files_tokenized == 0
