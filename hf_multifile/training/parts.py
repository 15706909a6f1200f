"""Describes a source for a run's history, and turns such a description, a *part*, into rows and content again."""

import copy
import json
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hf_multifile.cache.arrays import Stored
from hf_multifile.cache.corpus import Corpus
from hf_multifile.cache.index import Location
from hf_multifile.cache.tokenize import PieceBuilder
from hf_multifile.chat.template import ChatTemplate
from hf_multifile.data.arrays import blocks, count_up
from hf_multifile.data.collators import KINDS, MASKED_ROWS
from hf_multifile.data.content import Content, named
from hf_multifile.data.documents import Conversations, Pairs, Texts
from hf_multifile.data.hashes import hashed
from hf_multifile.data.record_rows import ChatSource, PairSource
from hf_multifile.data.source import Source
from hf_multifile.data.text_rows import TextSource
from hf_multifile.history.format import Part, Reference
from hf_multifile.options import CacheOptions, ChatOptions, PairOptions, ReadOptions, RowOptions
from hf_multifile.reading.files import File, member_name
from hf_multifile.reading.glob import CorpusFiles
from hf_multifile.reading.reader import PartReader, RecordShape
from hf_multifile.tokens.tokenizer import Specials
from hf_multifile.training.history import History
from hf_multifile.utils import digest


def describe(history: History, source: Source, name: str | None, is_whole: bool) -> str:
    """Add a source to the history, and return its key there. Unless that `is_whole`, only the dataset has its rows."""
    documents, store = source.documents, source.documents.store
    places = digest(documents.stored.key, documents.index.names)
    key = digest(name, source.fingerprint, places, is_whole)
    part: Part = {"name": name, "fingerprint": source.fingerprint, "places": places, "content": documents.content}
    part |= {"documents are": type(documents).__name__, "kind": source.kind.name, "limits": source.limits}
    if is_whole:

        def tokens() -> bytes:
            fields = {"checksums": documents.file_checksums(), "specials": documents.specials}
            return json.dumps(documents.corpus.describe_tokens() | fields).encode()

        arrays = {
            "documents": documents.stored,
            "sections": hashed(documents),
            "spans": source.plan,
            "rows": source.plan,
        }
        part |= {each: history.refer(stored, each, store) for each, stored in arrays.items()}
        part["tokens"] = history.refer(store.text(digest("tokens", places), tokens), "text", store)
        columns = range(len(documents.corpus.tokenizers))  # a pickled copy has none
        part["spellings"] = [history.refer(documents.spelling(column), "text", store) for column in columns]
    history.parts[key] = part
    return key


def recalled(history: History, part: Part, live: list[Source], as_it_was: bool = False) -> Source:
    """Return a source with the rows of a part. It reads the tokens of a `live` source, if one has them.

    With `as_it_was` it also has the files and lines of its time, and then may need the tokens of that time.
    """
    same = [source for source in live if source.documents.content == part["content"]]
    if as_it_was and "tokens" in part:
        same = [
            each for each in same if digest(each.documents.stored.key, each.documents.index.names) == part["places"]
        ]
    if found := next((source for source in same if source.fingerprint == part["fingerprint"]), None):
        return found
    alike = [source for source in same or live if type(source.documents).__name__ == part["documents are"]]
    if "tokens" not in part or not alike:
        cause = 'on_changed_data="never" keeps no rows' if alike else "it has no source of their kind to read them"
        raise ValueError(f"These steps had other data than this trainer, and {cause}. Give it the data of that time.")
    documents = alike[0].documents
    if not same:
        described = history.value(part["tokens"])
        like = next((each for each in alike if each.documents.store.folder.name == described["folder"]), alike[0])
        documents = copy.copy(like.documents)
        documents.corpus = documents.corpus.as_it_was(described)
        documents.recall(history.array(part["documents"]), described["specials"])
    plan = _RecalledPlan(history, part["spans"], part["rows"])
    shape = {"row_kind": KINDS[part["kind"]], "limits": tuple(part["limits"])}
    return alike[0].changed(documents=documents, given=plan, filters=(), **shape)


def reopened(history: History, part: Part, tokenizers: list[Any], cache: str | None) -> Source:
    """Return a source with the rows of a part, for someone who has only its tokenizers and the token cache."""
    described, are = history.value(part["tokens"]), part["documents are"]
    reading = ReadOptions(file_format=described["format"])
    listing, tokenizers = CorpusFiles([File("", "")], None, []), tokenizers[: 1 + (are == "Pairs")]
    options = CacheOptions(token_cache_dir=cache)
    corpus = Corpus(listing, tokenizers, PartReader(reading, RecordShape(["text"])), options, PieceBuilder)
    corpus.specials = [Specials.of(tokenizer, at == 1) for at, tokenizer in enumerate(tokenizers)]
    corpus, kind, limits = corpus.as_it_was(described), KINDS[part["kind"]], tuple(part["limits"])
    source: Source
    if are == "Pairs":
        source = PairSource(Pairs(corpus, None), kind, limits, PairOptions())
    elif are == "Texts":
        source = TextSource(Texts(corpus, kind == MASKED_ROWS, add_eos=True), kind, limits, RowOptions())
    else:
        template = ChatTemplate(tokenizers[0], None, None)
        source = ChatSource(Conversations(corpus, None), kind, limits[0], ChatOptions(), template)
    source.documents.store = history.store
    source.documents.recall(history.array(part["documents"]), described["specials"])
    return source.changed(given=_RecalledPlan(history, part["spans"], part["rows"]))


class _RecalledPlan(NamedTuple):
    history: History
    spans: Reference
    rows: Reference

    @property
    def key(self) -> tuple:
        return self.spans["check"], self.rows["check"]

    def plan(self, source: Source) -> Stored:
        arrays = {"spans": self.history.array(self.spans), "rows": self.history.array(self.rows)}
        return Stored(self.spans["key"], arrays, dict(zip(arrays, self.key, strict=True)))


def spans_in(history: History, part: Part, rows: np.ndarray) -> np.ndarray:
    entries = history.array(part["rows"]).take(rows)
    return history.array(part["spans"]).take(count_up(entries["spans"], entries["first"]))


def names_of(history: History, part: Part, spans: np.ndarray) -> np.ndarray:
    origins = history.array(part["documents"])["start"][spans["document"]]
    return named(history.array(part["sections"]), origins + spans["start"] + spans["context"], origins + spans["stop"])


def places_in(history: History, part: Part, rows: np.ndarray) -> list[list[Location]]:
    """Return, for each of a part's rows, where its documents started. This needs neither their files nor tokens."""
    described, counts = history.value(part["tokens"]), history.array(part["rows"])["spans"][rows]
    documents = history.array(part["documents"]).take(spans_in(history, part, rows)["document"])
    origins = (described["origins"][origin] for origin in documents["origin"].tolist())
    names = (member_name(described["files"][file], member) for file, member, *_ in origins)
    places = map(Location, names, documents["line"].tolist())
    return [[next(places) for _ in range(count)] for count in counts.tolist()]


def trained_on(history: History, keys: list[str]) -> Content:
    """Return the content of all rows of these parts."""
    parts = [history.parts[key] for key in keys]
    size = sum(len(history.array(part["spans"])) + len(history.array(part["sections"])) // 2 for part in parts)
    return Content(
        digest("rows", [part["fingerprint"] for part in parts]), partial(_names_in_rows, history, parts), size
    )


def known_to(history: History, keys: list[str]) -> Content:
    """Return the content of all files of these parts."""
    sections = list({(part := history.parts[key])["content"]: part["sections"] for key in keys}.values())
    size = sum(len(history.array(each)) for each in sections)
    return Content(digest([each["check"] for each in sections]), partial(_names_of_all, history, sections), size)


def stored_content(history: History, reference: Reference) -> Content:
    return Content(reference["check"], partial(_blocks_of, history, reference), len(history.array(reference)))


def _blocks_of(history: History, reference: Reference) -> Iterator[np.ndarray]:
    array = history.array(reference)
    return (array[block] for block in blocks(len(array)))


def _names_in_rows(history: History, parts: list[Part]) -> Iterator[np.ndarray]:
    return (names_of(history, part, spans) for part in parts for spans in _blocks_of(history, part["spans"]))


def _names_of_all(history: History, references: list[Reference]) -> Iterator[np.ndarray]:
    for sections in (block for reference in references for block in _blocks_of(history, reference)):
        yield named(sections, sections["start"], sections["start"] + sections["length"])
