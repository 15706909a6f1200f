"""Hashes each section and each document once. Splits, deduplication and resumes all find equal text by these hashes.

A section is a document, or about 2,000 tokens of a long text. Special tokens that rows add play no part.
"""

import itertools
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import xxhash

from hf_multifile.cache.arrays import Stored
from hf_multifile.data.arrays import blocks, blocks_by_sum, count_up, offsets, structured
from hf_multifile.data.documents import Conversations, Documents, Pairs
from hf_multifile.data.sections import LONGEST_UNDIVIDED, Read, section_edges
from hf_multifile.utils import digest

SECTION = np.dtype([("key", "u8"), ("start", "i8"), ("length", "i8")])  # in positions
HASH = np.dtype(
    [
        ("high", "u8"),  # with `low`, 128 bits of all that the document holds
        ("low", "u8"),
        ("group", "u8"),  # of a conversation's first prompt, a pair's input, or a whole text
        ("alias", "u8"),  # of a conversation whatever is scored, or of a pair in either direction
    ]
)

_JOB = 1 << 26  # positions that one process hashes at a time; no result depends on it
_TOKENS_AT_ONCE = 1 << 20
_BASE = 0x9E3779B97F4A7C15  # the sides of users' splits depend on it, so it never changes
_MARKS = str.maketrans("", "", " \t\n\r#▁ĠĊĉč")  # how vocabularies spell spaces and the inside of a word
_found: weakref.WeakKeyDictionary[Documents, Stored] = weakref.WeakKeyDictionary()


def hashed(documents: Documents) -> Stored:
    """Return the "sections" and the "hashes" of a corpus. Ranks that ask at the same time share the work."""
    if documents not in _found:
        _found[documents] = documents.store.get(
            key := digest("hashes", documents.key),
            _joined_jobs(documents, key),
            sections=SECTION,
            hashes=HASH,
        )
    return _found[documents]


def sections_of(documents: Documents) -> np.ndarray:
    return hashed(documents).arrays["sections"]


def hashes_of(documents: Documents) -> np.ndarray:
    return hashed(documents).arrays["hashes"]


def reader_of(documents: Documents, number: int) -> Read:
    """Return a function that reads any range of one document's own tokens."""
    first = int(documents.table["first"][number])
    return lambda start, stop: documents.tokens(np.array([first + start]), np.array([first + stop]))


def uniform(hashes: np.ndarray, seed: int, depth: int = 0) -> np.ndarray:
    """Turn each hash into a number from 0 to 1."""
    return (_mixed(hashes ^ np.uint64(xxhash.xxh64_intdigest(f"{seed} {depth}".encode()))) >> np.uint64(11)) / 2.0**53


def side_hashes(documents: Documents, block: slice, only_prompts: bool) -> np.ndarray:
    """Return the hashes that `by="document"` and `by="prompt"` go by: the sum of (id + 1) * base^place."""
    documents.require_sound(block.start, block.stop)
    table = documents.table[block]
    firsts, sizes = table["first"], _prompt_sizes(documents, table) if only_prompts else table["size"]
    if documents.entries == 1:  # with any wrapping that masked rows leave out
        firsts, sizes = firsts - table["flags"], sizes + table["other"]
    counts = -(-sizes // _TOKENS_AT_ONCE)
    owners, starts = np.arange(len(table)).repeat(counts), count_up(counts) * _TOKENS_AT_ONCE
    lengths = np.minimum(sizes[owners] - starts, _TOKENS_AT_ONCE)
    powers = np.cumprod(np.append(np.uint64(1), np.full(lengths.max(initial=0), _BASE, np.uint64)))
    lows, result = firsts[owners] + starts, np.zeros(len(table), np.uint64)
    for some in blocks_by_sum(lengths, _TOKENS_AT_ONCE):
        ids = documents.tokens(lows[some], lows[some] + lengths[some]).astype(np.uint64) + np.uint64(1)
        sums = np.add.reduceat(ids * powers[count_up(lengths[some])], offsets(lengths[some])[:-1])
        np.add.at(result, owners[some], sums * np.uint64(_BASE) ** starts[some].astype(np.uint64))
    return result


def _joined_jobs(documents: Documents, key: str) -> Any:
    """Return the computation of all hashes. A large corpus is first divided into jobs, outside the whole's lock."""
    firsts = np.unique(documents.at(np.arange(0, documents.length, _JOB))).tolist()
    jobs = [partial(_hash, documents, *ends) for ends in itertools.pairwise([*firsts, len(documents)])]
    if len(jobs) == 1 or documents.store.find(key):
        return partial(_hash, documents, 0, len(documents))
    named = {digest(key, _JOB, number): job for number, job in enumerate(jobs)}
    parts = documents.store.share_out(named, sections=SECTION, hashes=HASH)
    return lambda: (part.arrays for part in parts)


def _hash(documents: Documents, first: int, stop: int) -> Iterator[dict[str, np.ndarray]]:
    documents.require_sound(first, stop)
    prefixes = (documents.source_prefix, "") if isinstance(documents, Pairs) else ()
    spellings = list(map(_Spelling, documents.corpus.tokenizers, prefixes))
    for block in blocks(stop - first):
        table = documents.table[first:stop][block]
        if documents.entries == 1:
            sections, hashes = _hash_texts(documents, table, first + block.start)
        else:
            hashes = _hash_records(documents, table, spellings)
            sections = structured(SECTION, len(table), key=hashes["high"], start=table["start"], length=table["width"])
        yield {"sections": sections, "hashes": hashes}


def _hash_texts(documents: Documents, table: np.ndarray, first: int) -> tuple[np.ndarray, np.ndarray]:
    long = np.flatnonzero(table["size"] > LONGEST_UNDIVIDED).tolist()
    edges = {at: section_edges(reader_of(documents, first + at), int(table["size"][at])) for at in long}
    counts = np.ones(len(table), np.int64)
    counts[long] = [len(each) - 1 for each in edges.values()]
    owners, bounds = table.repeat(counts), offsets(counts)
    lows, highs = np.zeros(len(owners), np.int64), owners["size"].copy()
    for at, own in edges.items():
        lows[bounds[at] : bounds[at + 1]], highs[bounds[at] : bounds[at + 1]] = own[:-1], own[1:]
    digests = _digests(documents, owners["first"] + lows, highs - lows)
    wholes = digests[bounds[:-1]]
    for at in np.flatnonzero(counts > 1).tolist():
        wholes[at] = np.frombuffer(xxhash.xxh3_128_digest(digests[bounds[at] : bounds[at + 1]].tobytes()), np.uint64)
    starts = owners["start"] + (lows + owners["head"]) * (lows > 0)  # the special tokens go with the outer sections
    lengths = np.diff(starts, append=table["start"][-1] + table["width"][-1])
    sections = structured(SECTION, len(owners), key=digests[:, 0], start=starts, length=lengths)
    return sections, structured(HASH, len(table), high=wholes[:, 0], low=wholes[:, 1], group=wholes[:, 0])


def _hash_records(documents: Documents, table: np.ndarray, spellings: list["_Spelling"]) -> np.ndarray:
    is_chat, middles = isinstance(documents, Conversations), table["first"] + table["size"]
    first = _digests(documents, table["first"], table["size"])
    second = _digests(documents, middles + is_chat, table["other"] - is_chat)  # a mask's flags change no label
    both = _mixed(first) + second
    if is_chat:
        group, alias = _digests(documents, table["first"], _prompt_sizes(documents, table))[:, 0], first[:, 1]
    else:
        inputs, targets = spellings
        group = first[:, 0]
        alias = inputs.hashes(documents, table["first"], table["size"])
        alias += targets.hashes(documents, middles, table["other"])
    return structured(HASH, len(table), high=both[:, 0], low=both[:, 1], group=group, alias=alias)


def _prompt_sizes(documents: Documents, table: np.ndarray) -> np.ndarray:
    """Count the ids before each conversation's first answer. One without an answer counts whole."""
    assert isinstance(documents, Conversations)
    sizes, masks = table["size"].copy(), table["first"] + table["size"]
    if documents.answer_header is None:
        has_answer = table["other"] > 1
        sizes[has_answer] = documents.tokens(masks[has_answer] + 1, masks[has_answer] + 2)
    elif header := np.array(documents.answer_header, np.uint32).tobytes():
        for at in range(len(table)):
            ids = documents.tokens(table["first"][at : at + 1], masks[at : at + 1]).astype(np.uint32).tobytes()
            sizes[at] = len(ids.partition(header)[0]) // 4
    return sizes


class _Spelling:
    """Hashes texts by their characters, without a prefix before them and without spaces.

    So a text has the same hash as a target and as an input, although a prefix may cut its first word into other tokens.
    """

    def __init__(self, tokenizer: Any, prefix: str) -> None:
        vocabulary = tokenizer.get_vocab()
        ids, texts = list(vocabulary.values()), [token.translate(_MARKS) for token in vocabulary]
        codes = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.uint64)
        self._values, self._lengths = np.zeros((2, max(len(tokenizer), max(ids) + 1)), np.uint64)
        counts = np.array(list(map(len, texts)))
        self._values[ids], self._lengths[ids] = _polynomials(_mixed(codes), np.ones_like(codes), counts)
        before = np.array(tokenizer(prefix, add_special_tokens=False)["input_ids"] if prefix else [], np.int64)
        self._prefix = self._hash(before, np.array([len(before)]))

    def hashes(self, documents: Documents, lows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        found = []
        for some in blocks_by_sum(sizes, _TOKENS_AT_ONCE):
            values, lengths = self._hash(documents.tokens(lows[some], lows[some] + sizes[some]), sizes[some])
            found.append(values - self._prefix[0] * np.uint64(_BASE) ** (lengths - self._prefix[1]))
        return _mixed(np.concatenate(found))

    def _hash(self, ids: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _polynomials(self._values.take(ids, mode="clip"), self._lengths.take(ids, mode="clip"), counts)


def _polynomials(values: np.ndarray, lengths: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join the hashes of strings with these lengths, `counts` at a time. Return the joined hashes and lengths."""
    bounds, ends = offsets(counts), np.append(np.uint64(0), np.cumsum(lengths))
    terms = values * np.uint64(_BASE) ** (ends[bounds[1:]].repeat(counts) - ends[1:])
    return np.diff(np.append(np.uint64(0), np.cumsum(terms))[bounds]), np.diff(ends[bounds])


def _digests(documents: Documents, lows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return the two halves of a 128-bit hash for each range of tokens."""
    found: list[bytes] = []
    for some in blocks_by_sum(sizes, _TOKENS_AT_ONCE):
        ids = documents.tokens(lows[some], lows[some] + sizes[some]).astype(np.uint32).data  # a piece may have 16 bits
        found += [xxhash.xxh3_128_digest(ids[a:b]) for a, b in itertools.pairwise(offsets(sizes[some]).tolist())]
    return np.frombuffer(b"".join(found), np.uint64).reshape(-1, 2)


def _mixed(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values ^ (values >> np.uint64(31))
