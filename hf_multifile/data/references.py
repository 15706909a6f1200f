"""Reads the targets of pairs from their files again, for metrics such as BLEU.

Decoded labels will not do as references. They have lost the words that the vocabulary lacks, and what truncation cut.
"""

import bisect
import threading
from collections import defaultdict
from collections.abc import Iterator

from hf_multifile.cache.corpus import Corpus
from hf_multifile.cache.index import Location, TokenIndex
from hf_multifile.data.rows import Rows, table_of
from hf_multifile.reading import slices
from hf_multifile.reading.parts import Part
from hf_multifile.reading.remote import Stores


def read_references(dataset: Rows) -> list[str]:
    """Return the target of each row that the trainers evaluate, as its file has it."""
    table = table_of(dataset).for_evaluation()
    wanted: dict[tuple[Corpus, int], dict[tuple[Location, int], list[int]]] = defaultdict(lambda: defaultdict(list))
    for row in range(table.size):
        ((documents, number, *_),) = table.portions(row)
        corpus, index, entry = documents.corpus, documents.index, documents.entries * number
        wanted[corpus, index.origin(entry).file][index.locate(entry), _earlier_on_its_line(index, entry)].append(row)
    references: dict[int, str] = {}
    for (corpus, file), rows in wanted.items():
        for key, target in _targets(corpus, file):
            references |= dict.fromkeys(rows.get(key, ()), target)
    return [references[row] for row in range(table.size)]


def _earlier_on_its_line(index: TokenIndex, entry: int) -> int:
    """Count the pairs before this one that share its line, as in a JSON array. A pair is two entries."""
    place = index.locate(entry)
    start = bisect.bisect_left(range(0, entry, 2), True, key=lambda other: index.locate(other) == place)
    return entry // 2 - start


def _targets(corpus: Corpus, file: int) -> Iterator[tuple[tuple[Location, int], str]]:
    """Yield each target of a file with its place, and with the number of earlier records on its line."""
    reader, listing = corpus.reader, corpus.listing
    files = [listing.files[file], *(listing.targets[file : file + 1] if listing.targets else ())]
    stores, previous, earlier = Stores(reader.options.storage_options), None, 0
    for _, part, _ in reader.read_files(files, stores, slices.LINE, threading.Event(), aligned=len(files) == 2):
        if isinstance(part, Part):
            name, records = corpus.token_index.name(file, part.member), part.parse()
            for line, target in zip(records.lines, records.columns[-1], strict=True):
                place = Location(name, part.line + line)
                previous, earlier = place, earlier + 1 if place == previous else 0
                yield (place, earlier), target
