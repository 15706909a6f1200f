"""Renders records, and finds which characters and then which tokens of each are scored. All of this holds the GIL.

The scored ranges are given as their bounds: a flat list of start, stop, start, stop, and so on.
"""

import itertools
import json
import threading
import unicodedata
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import orjson

from hf_multifile.chat.answers import TextEnd, find_answers
from hf_multifile.chat.lost_parts import NOTHING_TO_SCORE, problem_with
from hf_multifile.chat.messages import KEY_KINDS, BadConversation, Conversation, Finding, parse, to_json
from hf_multifile.chat.probing import ProbedTemplate, control_tokens
from hf_multifile.chat.quotes import find_quotes, without_own_endings
from hf_multifile.chat.template import ChatTemplate, UnknownTurns
from hf_multifile.chat.turns import TurnFormat
from hf_multifile.options import TrainOn
from hf_multifile.reading.records import NO_MASK, Problem
from hf_multifile.tokens.engine import Ragged
from hf_multifile.tokens.tokenizer import TokenizerSpec, any_of

# The cache stores these flags of a record.
QUOTES = 1  # it quotes a control token
UNWRAPPED = 4  # it has no template, and still needs the tokenizer's special tokens
_NO_MASK_REMEDY = 'Pass another chat_template=, or score every token with train_on="all".'
_OFFSETS_BATCH = 256  # texts whose offsets the tokenizer is asked for at once


class RenderedRecord(NamedTuple):
    """Holds a rendered record."""

    text: str
    bounds: list[int]  # of the scored ranges, in characters
    flags: int
    unused_keys: tuple[Finding, ...]
    spelt: tuple[list[int], list[int]] | None = None  # its ids and their bounds, if those are not its text's


class RecordRenderer:
    """Renders records. It probes the template when the first record needs that."""

    def __init__(
        self, tokenizer: Any, template: ChatTemplate, train_on: TrainOn, ignored: list[str], lock: Any
    ) -> None:
        self._tokenizer, self._template, self._train_on = tokenizer, template, train_on
        self._ignored, self._lock = ignored, lock
        self._control_in_json = any_of(to_json(token)[1:-1] for token in control_tokens(tokenizer, template))
        self._probed = lru_cache(256)(self._probe)

    def __call__(self, text: str) -> RenderedRecord | Problem:
        """Return a record of ChatColumnSet rendered, or what is wrong with it."""
        if text.startswith("["):
            return self._take_ids(*np.array(orjson.loads(text), np.int64))
        try:
            record, findings = parse(text)
            if isinstance(record, Conversation):
                return self._score(record, findings)
        except BadConversation as error:
            return Problem(str(error))
        except UnknownTurns as error:
            return Problem(f"{NO_MASK}, because {error}", _NO_MASK_REMEDY)
        if not record.completion and self._train_on != "all" and self._tokenizer.eos_token is None:
            return NOTHING_TO_SCORE
        whole, start = record.prompt + record.completion, 0 if self._train_on == "all" else len(record.prompt)
        rendered = RenderedRecord(whole, [start, len(whole)], self._flags(record) | UNWRAPPED, tuple(findings))
        return problem_with(findings, self._ignored) or rendered

    def sanitized_ids(self, text: str) -> list[int]:
        """Return the ids of a conversation, with the control tokens that it quotes spelt out as text."""
        record, _ = parse(text)
        assert isinstance(record, Conversation)
        template = self._template_for(record)
        settings = {"tokenize": True, "return_dict": False, "sanitize_control_tokens": True}
        messages = without_own_endings(record.messages, template.end_tokens)
        return template.apply(template.form, messages, record.tools, **settings)

    def _take_ids(self, ids: np.ndarray, labels: np.ndarray) -> RenderedRecord | Problem:
        """Return a conversation that is tokenized already. It gets no template and no special token."""
        if unknown := ids[(ids < 0) | (ids >= self._vocabulary)].tolist():
            return Problem(f"it has the id {unknown[0]}, and the tokenizer's go from 0 to {self._vocabulary - 1}")
        if ((labels != ids) & (labels != -100)).any():
            return Problem('a label is neither -100 nor the id at its place. "labels" must not be shifted')
        is_scored = (labels != -100) | (self._train_on == "all")
        bounds = np.flatnonzero(np.diff(is_scored, prepend=False, append=False)).tolist()
        if not is_scored[1:].any():
            return NOTHING_TO_SCORE
        return RenderedRecord("", [], UNWRAPPED, (), (ids.tolist(), bounds[-2 * (self._train_on == "last") :]))

    @cached_property
    def _vocabulary(self) -> int:
        with self._lock:
            return len(self._tokenizer)

    def _flags(self, record: tuple) -> int:
        contents = record[:2]  # the messages and tools, or the prompt and completion
        return QUOTES if self._control_in_json.search(to_json(contents)) else 0

    def _template_for(self, record: Conversation) -> ProbedTemplate:
        return self._probed(bool(record.tools), to_json(record.variables or {}))

    def _probe(self, has_tools: bool, variables: str) -> ProbedTemplate:
        return ProbedTemplate(self._tokenizer, self._template.with_variables(json.loads(variables)), has_tools)

    def _score(self, record: Conversation, findings: list[Finding]) -> RenderedRecord | Problem:
        """Render a conversation, check that all of it is printed, and find the characters that are scored."""
        template = self._template_for(record)
        if flags := self._flags(record):
            record = record._replace(messages=without_own_endings(record.messages, template.end_tokens))
            flags = self._flags(record)
        if not record.is_plain:
            record = record._replace(messages=template.form.convert(record.messages))
        # If the template rejects a record's own variables, only that record is bad. So try them before the turns.
        text = template.render(record.messages, record.tools) if record.variables else None
        turn_format = None if self._train_on == "all" else template.turn_format()
        text = template.render(record.messages, record.tools) if text is None else text
        ends, unprinted = template.text_ends(record, text, turn_format)
        findings = list(dict.fromkeys(findings + unprinted))
        if findings and (problem := problem_with(findings, self._ignored)):
            return problem
        if turn_format is None:
            bounds, is_open = [0, len(text)], template.is_open_ended and record.messages[-1]["role"] == "assistant"
        else:
            bounds, is_open = self._scored_ranges(record, text, ends, turn_format)
        if not bounds:
            return NOTHING_TO_SCORE
        quotes = []
        if flags and not self._template.sanitizes:
            quotes = find_quotes(record, text, template.render, template.turn_tokens)
        if is_open:  # without an end, the model would not learn to stop
            text += template.closing(record.messages[-1])
            bounds[-1] = len(text)
        rendered = RenderedRecord(text, bounds, flags, tuple(each for each in findings if each.kind in KEY_KINDS))
        if not quotes:
            return rendered
        with self._lock:
            ids, offsets = template.speller.encode(text, quotes)
        return rendered._replace(spelt=(ids, _token_bounds(offsets, bounds)))

    def _scored_ranges(
        self, record: Conversation, text: str, ends: list[TextEnd] | None, turn_format: TurnFormat
    ) -> tuple[list[int], bool]:
        """Return the bounds of the scored answers, and whether the template leaves the last of them open."""
        if ends is None:
            raise UnknownTurns(
                "what the template prints around a message depends on how its text ends, or on its length"
            )
        answers = find_answers(text, record.messages, ends, turn_format)
        first = record.prompt_messages
        if self._train_on == "last":
            first = max(first, *(at for at, each in enumerate(record.messages) if each["role"] == "assistant"), 0)
        scored = [one for one in answers if one.message >= first and record.messages[one.message].get("weight") != 0]
        return [bound for answer in scored for bound in (answer.start, answer.stop)], bool(
            scored and scored[-1].is_open
        )


class ScoredTokenFinder:
    """Converts scored ranges from characters to tokens. A token that is partly inside a range counts as inside."""

    def __init__(self, spec: TokenizerSpec, lock: threading.Lock) -> None:
        self._spec, self._lock = spec, lock

    def find(self, records: list[RenderedRecord], tokens: Ragged) -> list[list[int]]:
        """Return the bounds of each record's scored ranges among its `tokens`."""
        ids, counts = tokens
        found = self._by_bytes(records, tokens)
        rest = [at for at in range(len(records)) if at not in found]  # asking the tokenizer takes far longer
        ask = self._by_offsets if self._spec.is_fast else self._by_prefixes
        stops = np.cumsum(counts)
        for start in range(0, len(rest), _OFFSETS_BATCH):
            batch = rest[start : start + _OFFSETS_BATCH]
            sequences = [ids[stops[at] - counts[at] : stops[at]].tolist() for at in batch]
            with self._lock:
                found.update(zip(batch, ask([records[at] for at in batch], sequences), strict=True))
        return [found[at] for at in range(len(records))]

    @cached_property
    def _token_bytes(self) -> np.ndarray | None:
        """Return each id's length in bytes, if the tokenizer is byte-level, adds no space, and at most applies NFC."""
        with self._lock:
            if not self._spec.is_fast:
                return None
            pipeline = self._spec.backend.steps
            splitter = orjson.dumps(pipeline["pre_tokenizer"])
            harmless = (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
            if b'"ByteLevel"' not in splitter or b'space":true' in splitter or pipeline["normalizer"] not in harmless:
                return None
            vocabulary, added = self._spec.tokenizer.get_vocab(), self._spec.tokenizer.get_added_vocab()
        sizes = np.zeros(max(vocabulary.values()) + 1, np.int32)
        sizes[list(vocabulary.values())] = list(map(len, vocabulary))
        sizes[list(added.values())] = [len(token.encode()) for token in added]
        return sizes

    def _by_bytes(self, records: list[RenderedRecord], tokens: Ragged) -> dict[int, list[int]]:
        """Find the bounds by adding up the lengths of byte-level tokens, and return them by the record's index.

        That is exact if a record's tokens add up to its text. The others are left out, as where an added token swallows
        white space or NFC changes the text.
        """
        ids, counts = tokens
        if self._token_bytes is None:
            return {}
        token_starts = np.append(0, np.cumsum(self._token_bytes[ids], dtype=np.int64))  # in all texts, end to end
        first_tokens = np.append(0, np.cumsum(counts))
        offsets = [_byte_offsets(record.text, [*record.bounds, len(record.text)]) for record in records]
        sizes = np.array([len(record.bounds) for record in records], np.int64)
        bounds = np.fromiter(itertools.chain.from_iterable(each[:-1] for each in offsets), np.int64, sizes.sum())
        bounds += np.repeat(token_starts[first_tokens[:-1]], sizes)
        bounds[::2] = token_starts.searchsorted(bounds[::2], "right") - 1
        bounds[1::2] = token_starts.searchsorted(bounds[1::2])
        flat = (bounds - np.repeat(first_tokens[:-1], sizes)).tolist()
        totals, stops = np.diff(token_starts[first_tokens]).tolist(), np.cumsum(sizes).tolist()
        applies_nfc = self._spec.backend.steps["normalizer"] is not None
        return {
            at: flat[stops[at] - len(record.bounds) : stops[at]]
            for at, record in enumerate(records)
            if offsets[at][-1] == totals[at] and (not applies_nfc or unicodedata.is_normalized("NFC", record.text))
        }

    def _by_offsets(self, records: list[RenderedRecord], sequences: list[list[int]]) -> list[list[int]]:
        """Find the bounds from the character offsets that a fast tokenizer reports."""
        texts = [record.text for record in records]
        encoded = self._spec.tokenizer(texts, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        if encoded["input_ids"] != sequences:
            raise ValueError("With sanitize_control_tokens, scored tokens can be found for byte-level tokenizers only.")
        offsets = zip(records, encoded["offset_mapping"], strict=True)
        return [_token_bounds(own, record.bounds) for record, own in offsets]

    def _by_prefixes(self, records: list[RenderedRecord], sequences: list[list[int]]) -> list[list[int]]:
        """Find the bounds for a pure-Python tokenizer, which has no offsets, by encoding the text up to each bound."""
        found: list[list[int]] = [[] for _ in records]
        for record, ids, bounds in zip(records, sequences, found, strict=True):
            for nth, bound in enumerate(record.bounds):
                (head,) = self._spec.call([record.text[:bound]])
                # A token that differs lies across the bound. A start goes before it, and a stop after it.
                across = (at + nth % 2 for at, (a, b) in enumerate(zip(head, ids, strict=False)) if a != b)
                bounds.append(next(across, min(len(head), len(ids))))
        return found


def _token_bounds(offsets: list[tuple[int, int]], bounds: list[int]) -> list[int]:
    """Convert bounds from characters to tokens, given where each token starts and stops in the text."""
    starts, stops = np.maximum.accumulate(np.array(offsets, np.int64).reshape(-1, 2)).T
    found = np.array(bounds, np.int64)
    found[::2], found[1::2] = stops.searchsorted(found[::2], "right"), starts.searchsorted(found[1::2])
    return found.tolist()


def _byte_offsets(text: str, offsets: list[int]) -> list[int]:
    """Convert ascending offsets in a text from characters to UTF-8 bytes."""
    if text.isascii():
        return offsets
    return list(itertools.accumulate([len(text[a:b].encode()) for a, b in itertools.pairwise([0, *offsets])]))
