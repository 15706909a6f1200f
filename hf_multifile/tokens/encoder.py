"""Gives texts of any length their exact ids in bounded memory, with the fastest engine that agrees with the tokenizer.

Tokenizing a text whole takes about 150 times its size in memory, and cutting it at line ends changes the ids. So a long
text is cut into segments at the start or end of a word, and each cut is checked first. Take the 64 characters before it
and the 64 after it. The cut is safe if the ids of `before + after` start with the ids of `before`. The next segment is
then encoded behind `before`, so that it is not treated as the start of a text, and the ids of `before` are dropped.
"""

import contextlib
import functools
import itertools
import logging
import re
import threading
import unicodedata
from collections.abc import Callable, Container, Iterator
from concurrent.futures import CancelledError

import numpy as np

from hf_multifile.process import DaemonThreads
from hf_multifile.reading.slices import MAX_UNCUT
from hf_multifile.tokens.bpe import Fastokens, Metaspace
from hf_multifile.tokens.engine import Engine, Ragged, TokenizerEngine, equal, join, to_bytes
from hf_multifile.tokens.tokenizer import AWKWARD, TokenizerSpec
from hf_multifile.tokens.words import Words

logger = logging.getLogger(__name__)

_Segments = dict[int, tuple[int, int, str]]  # by index in the queue: start, stop, and the text before the start
ENGINES: tuple[Callable[[TokenizerEngine], Engine], ...] = (Words, Metaspace, Fastokens)
SEGMENT_CHARS = 32 << 10
_CHECKED_CHARS = 64  # before a cut, and after it
_TOKEN_REACH = 32  # how far from a cut a token that lies across it is looked for; SentencePiece's longest has 16
_TRIES = 64  # positions that are checked for each cut
_TEXT_OVERHEAD = 32  # an engine's memory for one more text, in characters
_SURROGATE = re.compile("[\ud800-\udfff]")
# Cuts are tried after a letter or digit, before white space or CJK punctuation. They decide the keys of a file's parts.
_USUAL_CUTS = re.compile(r"(?<=[^\W_])(?:[ \t\n，。、；：！？]|\r\n)")

_shared: list[dict[str, Engine]] = []  # by the tokenizer's fingerprint, for each `sharing_engines` that is open


class NoSafeCut(Exception):
    """Reports texts that go on too long without a safe cut. Its argument maps their indices to where that begins."""


class Encoder:
    """Encodes texts, and keeps checking that its engine agrees with the tokenizer. It is thread-safe."""

    def __init__(self, spec: TokenizerSpec, lock: threading.Lock, stop: threading.Event) -> None:
        self._fallback, self._stop = TokenizerEngine(spec, lock), stop
        self._engine: Engine | None = None
        self._loading = threading.Lock()

    @property
    def engine(self) -> Engine:
        """Return the engine. It is loaded on first use, since that takes longer than tokenizing a piece."""
        with self._loading:
            self._engine = self._engine or _shared_engine(self._fallback)
            return self._engine

    @functools.cached_property
    def checks_vocabulary(self) -> bool:
        """Tell whether a cut inside a word must also be checked against the vocabulary."""
        with self._fallback.lock:
            return self._fallback.spec.is_sentencepiece

    def encode(self, texts: list[str], preceding: dict[int, str]) -> Ragged:
        """Return each text's ids. If text i continues a document, `preceding[i]` is what `text_before` returned for it.

        The work is done on a new thread. fastokens remembers the words that a thread has seen, in up to about 100 MB
        that only the thread's end frees.
        """
        with DaemonThreads(1) as thread:
            return thread.submit(self._encode_in_segments, texts, preceding).result()

    def find_cut(self, text: str, start: int, second: bool = False) -> int | None:
        """Return the first safe cut from `start` on in a file's raw text. `second` tries the less usual positions."""
        pattern = _other_cuts() if second else _USUAL_CUTS
        candidates = (match.start() for match in pattern.finditer(text, start, len(text) - _CHECKED_CHARS - 4))
        size = 1
        while cuts := list(itertools.islice(candidates, size)):
            pairs = [(_clean(before), _clean(after)) for before, after in (_around(text, at) for at in cuts)]
            for at, pair, is_safe in zip(cuts, pairs, _are_safe(self._fallback.encode, pairs), strict=True):
                if is_safe and self._no_token_crosses(*pair):
                    return at
            size = min(size * 8, 4096)
        return None

    def has_usual_cut_in_a_token(self, text: str) -> bool:
        """Tell whether a text would be cut inside a token if its cuts were not checked against the vocabulary."""
        if len(text) <= SEGMENT_CHARS or not any(char in text for char in "，。、；：！？"):
            return False
        cuts = self._first_cuts(text, _USUAL_CUTS, lambda before, after: True)
        return not all(self._no_token_crosses(*_around(text, at)) for at in cuts)

    def _encode_in_segments(self, texts: list[str], preceding: dict[int, str]) -> Ragged:
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        long = sorted({*np.flatnonzero(lengths > SEGMENT_CHARS).tolist(), *preceding})
        if not long:
            return self._encode_queue(texts, lengths, {})
        queue: list[str] = []  # a long text stands here once for each segment, and is sliced only a batch at a time
        segments: _Segments = {}
        uncut: dict[int, int] = {}
        repeats = np.ones(len(texts), np.int64)
        for previous, index in itertools.pairwise([-1, *long]):
            queue += texts[previous + 1 : index]
            text = texts[index]
            cuts = self._cuts(text)
            repeats[index] += len(cuts)
            for start, stop in itertools.pairwise([0, *cuts, len(text)]):
                if stop - start > MAX_UNCUT + 2 * SEGMENT_CHARS:
                    uncut.setdefault(index, start)
                before = _around(text, start)[0] if start else preceding.get(index, "")
                segments[len(queue)] = start, stop, before
                queue.append(text)
        if uncut:
            raise NoSafeCut(uncut)
        queue += texts[long[-1] + 1 :]
        lengths = np.repeat(lengths, repeats)
        lengths[list(segments)] = [stop - start for start, stop, _ in segments.values()]
        ids, counts = self._encode_queue(queue, lengths, segments)
        return ids, np.add.reduceat(counts, np.cumsum(repeats) - repeats)

    def _cuts(self, text: str) -> list[int]:
        """Return one safe cut for each block of SEGMENT_CHARS after the first, if the block has one."""
        cuts = self._first_cuts(text, _USUAL_CUTS, self._no_token_crosses)
        if len(cuts) < (len(text) - 1) // SEGMENT_CHARS:
            cuts += self._first_cuts(text, _other_cuts(), self._no_token_crosses, {at // SEGMENT_CHARS for at in cuts})
        return sorted(cuts)

    def _first_cuts(
        self, text: str, pattern: re.Pattern[str], allows: Callable[[str, str], bool], skipped: Container[int] = ()
    ) -> list[int]:
        """Return the first safe match of `pattern` in each block of SEGMENT_CHARS, except the first and `skipped`."""
        starts = range(SEGMENT_CHARS, len(text), SEGMENT_CHARS)
        blocks = [(start, start + SEGMENT_CHARS) for start in starts if start // SEGMENT_CHARS not in skipped]
        cuts = []
        for _ in range(_TRIES):  # each round checks one position of every block, in one call
            found = [(match.start(), stop) for start, stop in blocks if (match := pattern.search(text, start, stop))]
            if not found:
                break
            pairs = [_around(text, at) for at, _ in found]
            blocks = []
            for (at, stop), pair, is_safe in zip(found, pairs, _are_safe(self._encode, pairs), strict=True):
                if is_safe and allows(*pair):
                    cuts.append(at)
                else:
                    blocks.append((at + 1, stop))
        return cuts

    def _encode_queue(self, queue: list[str], lengths: np.ndarray, segments: _Segments) -> Ragged:
        """Check the engine on a sample of the queue, and then encode the queue in batches of the engine's size."""
        starts = {at: segments[at][0] if at in segments else 0 for at in range(0, len(queue), len(queue) // 4 + 1)}
        sample = [queue[at][start : start + 512] for at, start in starts.items()]
        if self.engine is not self._fallback and not equal(self._encode(sample), self._fallback.encode(sample)):
            logger.warning(f"The {self.engine.name} engine disagrees with the tokenizer, which takes over.")
            self._engine = self._fallback
        batch_numbers = (np.cumsum(lengths + _TEXT_OVERHEAD) - lengths) // self.engine.batch_chars
        bounds = [0, *(np.flatnonzero(np.diff(batch_numbers)) + 1).tolist(), len(queue)]
        return join([self._encode_batch(queue, *batch, segments) for batch in itertools.pairwise(bounds)])

    def _encode_batch(self, queue: list[str], first: int, end: int, segments: _Segments) -> Ragged:
        """Encode `queue[first:end]`. A segment is encoded behind the text before it, whose ids are then dropped."""
        texts, befores = queue[first:end], {}
        for index in sorted(segments.keys() & range(first, end)) if segments else ():
            start, stop, before = segments[index]
            texts[index - first] = before + queue[index][start:stop]
            if before:
                befores[index - first] = before
        if not befores:
            return self._encode(texts)
        ids, counts = self._encode([*texts, *befores.values()])
        counts, dropped = counts[: len(texts)], counts[len(texts) :]
        head, *tails = np.split(ids[: counts.sum()], (np.cumsum(counts) - counts)[list(befores)])
        counts[list(befores)] -= dropped
        return np.concatenate([head, *(tail[count:] for tail, count in zip(tails, dropped, strict=True))]), counts

    def _encode(self, texts: list[str]) -> Ragged:
        """Encode short texts with the engine, or with the tokenizer if the engine gives up."""
        if self._stop.is_set():
            raise CancelledError
        if texts and self.engine is not self._fallback:
            with contextlib.suppress(ValueError):  # fastokens gives up where its regular expressions hit their limits
                return self.engine.encode(texts)
            if middle := len(texts) // 2:  # or at a byte that the vocabulary lacks, so the other texts stay with it
                return join([self._encode(texts[:middle]), self._encode(texts[middle:])])
        return self._fallback.encode(texts)

    def _no_token_crosses(self, before: str, after: str) -> bool:
        """Check a cut inside a word for SentencePiece, where a word's far end can move any of its tokens.

        So the text near such a cut proves nothing. It is safe only if no token of the vocabulary could lie across it.
        """
        if after[:1].isspace() or not self.checks_vocabulary:
            return True
        normalized = self._fallback.spec.normalized
        head, whole = normalized(before[-_TOKEN_REACH:]), normalized(before[-_TOKEN_REACH:] + after[:_TOKEN_REACH])
        across = (whole[start:stop] for start in range(len(head)) for stop in range(len(head) + 1, len(whole) + 1))
        return whole.startswith(head) and self._vocabulary.isdisjoint(across)

    @functools.cached_property
    def _vocabulary(self) -> frozenset[str]:
        with self._fallback.lock:
            return frozenset(self._fallback.spec.tokenizer.get_vocab())


@contextlib.contextmanager
def sharing_engines() -> Iterator[None]:
    """Load each tokenizer's engine only once in this block, in which corpora are tokenized one after the other."""
    _shared.append(_shared[-1] if _shared else {})
    try:
        yield
    finally:
        _shared.pop()


def _shared_engine(fallback: TokenizerEngine) -> Engine:
    if not (_shared and fallback.spec.is_fast):
        return choose_engine(fallback)
    engines = _shared[-1]
    with fallback.lock:
        key = fallback.spec.fingerprint()
    if key not in engines:
        engines[key] = choose_engine(fallback)
    return fallback if isinstance(engines[key], TokenizerEngine) else engines[key].falling_back_on(fallback)


def choose_engine(fallback: TokenizerEngine) -> Engine:
    """Return the first engine that supports the tokenizer and agrees with it on awkward text, or else `fallback`."""
    if not fallback.spec.is_fast:
        return fallback
    added = [token["content"] for token in fallback.backend.steps["added_tokens"]]
    awkward = [*AWKWARD, *(f"{token}a {token} b{token}\n{token.upper()}  {token}" for token in added)]
    expected = fallback.encode(awkward)
    for make in ENGINES:
        with contextlib.suppress(ValueError):
            if equal((engine := make(fallback)).encode(awkward), expected):
                return engine
    return fallback


def text_before(before: str) -> str:
    """Return the last 64 characters of the raw text before a part, with CRLF turned into LF."""
    return _clean(before[-_CHECKED_CHARS:])


def _clean(text: str) -> str:
    """Return raw text as it will be tokenized: with LF for CRLF, and U+FFFD for each undecodable byte."""
    return _SURROGATE.sub("\ufffd", text).replace("\r\n", "\n")


def _around(text: str, cut: int) -> tuple[str, str]:
    """Return the 64 characters before a cut, and the 64 after it."""
    return text[max(cut - _CHECKED_CHARS, 0) : cut], text[cut : cut + _CHECKED_CHARS]


def _are_safe(encode: Callable[[list[str]], Ragged], pairs: list[tuple[str, str]]) -> list[bool]:
    """Tell for each pair of texts whether the first has ids, and the second adds to them without changing them."""
    ids = to_bytes(encode([text for before, after in pairs for text in (before, before + after)]))
    return [0 < len(a) < len(b) and b.startswith(a) for a, b in zip(ids[::2], ids[1::2], strict=True)]


@functools.cache
def _other_cuts() -> re.Pattern[str]:
    """Return the cuts to try in lists, and in languages such as Thai. None is inside base64 or a repeated character."""
    punctuation = "".join(char for char in map(chr, range(0xA0, 0x10000)) if unicodedata.category(char)[0] == "P")
    patterns = (
        r"(?<=\S) (?=\S)",  # a single space
        r"(?:(?<=\S\n)|(?<=\S\r\n))\S",  # a line's start
        r"(?:(?<=[\s\w]\S)|(?<=[\s\w]\S\S))(?<!__)\s",  # after one or two punctuation or combining marks
        rf"(?<=[^\W_])[,.;|{punctuation}]",
    )
    return re.compile("|".join(patterns))
