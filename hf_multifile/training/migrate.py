"""Turns a checkpoint of state 1, 2 or 3 into today's facts and stages. Nothing else in the package knows of those.

Such a checkpoint holds a fingerprint and the settings of its order, from which its stages are computed once. If its
data has changed, `hf_multifile_seen.npz` of state 3 says by content what its epoch had served.
"""

import io
import itertools
import json
import logging
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import xxhash

from hf_multifile.data.arrays import blocks, blocks_by_sum, numbers_in, offsets, structured
from hf_multifile.data.collators import MASKED_ROWS, PAIR_ROWS
from hf_multifile.data.content import NAMED, named, tally
from hf_multifile.data.cutting import lengths_of
from hf_multifile.data.documents import SPAN, Documents, Texts
from hf_multifile.data.duplicates import DUPLICATES, has_plain_text
from hf_multifile.data.hashes import SECTION, sections_of
from hf_multifile.data.mixing import MixTable
from hf_multifile.data.ranges import partitions_for
from hf_multifile.data.record_rows import ChatSource
from hf_multifile.data.selection import Selection, base_of, rows_in_base
from hf_multifile.data.source import Source
from hf_multifile.data.stream import RowStream
from hf_multifile.data.table import Table
from hf_multifile.data.text_rows import TextSource
from hf_multifile.errors import printable
from hf_multifile.history.format import Reference, Stage
from hf_multifile.training.facts import STATE_VERSION, Checkpoint, size_of_files
from hf_multifile.training.order import Facts, fixed_size_facts
from hf_multifile.training.run import Run
from hf_multifile.training.settings import differences
from hf_multifile.utils import digest, permute

logger = logging.getLogger(__name__)

_SEEN_FILE = "hf_multifile_seen.npz"
_VERSION_1_BUDGET = re.compile(
    r"(?P<batches_per_step>\d+) of (?P<batches_per_epoch>\d+) batches, "
    r"max_tokens=(?P<max_tokens>.+), max_rows=(?P<max_rows>.+)"
)
_POOLS = {"min_pool_size": 10_000, "pool_size": 100_000}  # the defaults, since state 1 does not store them
_SINCE_0_1 = (
    "a last token is not left alone in a row, a document's own BOS is not doubled, a token budget counts the "
    "collator's padding, and the flags give their seed to a mix or a stream"
)
_CHAT_SINCE_0_2 = "tools and system messages are read in more layouts"
_CHAT = (
    "a conversation that would lose a part is a bad record, a quoted token that opens or ends a turn stays text, an "
    "answer ends in just one end token, tool results come in the order of their calls, more layouts of tools and "
    "refusals are read, and an empty instruction adds no line feeds"
)
_PAIRS = "a target ends in EOS, a text's own BOS or EOS is not doubled, and files of targets are paired by name"
_MASKED = "masked text does not get the special tokens twice that it has already"
_AGAINST = (
    "deduplicate also removes the sections and inputs that evaluation has, and keeps what only a later source serves"
)
_NO_SEED = ' If the stream did have this seed, add it as "stream_seed" under "hf_multifile" in trainer_state.json.'
_BY_ROW = 'Its split was by row, the default of that release. Pass by="row", or --validation_split_by row.'


def upgrade(checkpoint: Checkpoint, run: Run) -> Facts:
    """Return a checkpoint's facts in today's form. If it is an old one, also give the run its stages."""
    if checkpoint.facts["version"] == STATE_VERSION:
        return checkpoint.facts
    run.is_sampling = False
    facts = upgrade_facts(checkpoint.facts, run.table, run.stream)
    starts = facts.get("starts", [[0, 0, None]])
    is_same = not run.table.sources or facts["fingerprints"][0] is not None
    is_same = is_same and not differences(facts, run.order_facts())
    is_in_rest = len(starts) == 1 and starts[0][2] is not None and checkpoint.step <= starts[0][2]
    if is_same and not is_in_rest:
        _replay(run, facts, starts, checkpoint.step)
    elif "seen" in facts and run.table.sources:
        facts |= _import_seen(run, checkpoint)
        if is_same:
            run.add_rest()
    else:
        run.stages.append(Stage(0, checkpoint.step, int(checkpoint.epoch), 0))
    return facts


def upgrade_facts(stored: Facts, table: Table | None, stream: RowStream | None) -> Facts:
    """Return facts with today's "fingerprints" where the old ones match the table, and with "advice" for an error."""
    if stored["version"] == STATE_VERSION:
        return stored
    facts = dict(stored)
    if stored["version"] == 1 and "global_batch" in stored:  # a number, or a budget in words
        if match := _VERSION_1_BUDGET.fullmatch(str(facts.pop("global_batch"))):
            numbers = {name: json.loads(text.replace("None", "null")) for name, text in match.groupdict().items()}
            facts |= {"batching": "budget", "padding": None, **numbers}
        else:
            facts |= fixed_size_facts(stored["global_batch"])
    if stream:
        facts.setdefault("stream_seed", 0)
        sizes = {"min_pool_size": stream.min_pool_size} | {name: facts[name] for name in _POOLS if name in facts}
        if "pool_size" not in facts:
            logger.warning(
                "The checkpoint is from version 0.1.0, which did not store a stream's pool_size. If that was not the "
                'default, stop, and add it as "pool_size" under "hf_multifile" in trainer_state.json.'
            )
        facts["first_pass"] = _POOLS | sizes | {"seed": stream.seed}
    if table and table.sources:
        old = [phase["fingerprint"] for phase in facts.get("phases", [facts] if "fingerprint" in facts else [])]
        matching = (
            [a == b for a, b in zip(old, _fingerprints(table), strict=False)]
            if old
            else [_has_first_rows(facts, table)]
        )
        new = iter(table.phase_fingerprints())
        facts["fingerprints"] = [each if is_same else None for is_same, each in zip(matching, new, strict=False)]
        facts["fingerprints"] += [None] * (len(old) - len(matching))
        facts["advice"] = "" if all(matching) and stored["version"] > 1 else _corrections(stored, table)
        facts["advice"] += _NO_SEED * bool(stream and stream.seed and "stream_seed" not in stored)
    return facts


def first_pass(facts: Facts) -> Callable[[int], Iterator[np.ndarray]] | None:
    """Return the order of a stream's first pass, if the run began with a release that drew it from a pool."""
    return partial(_from_pool, **facts["first_pass"]) if "first_pass" in facts else None


def _from_pool(size: int, min_pool_size: int, pool_size: int, seed: int | None) -> Iterator[np.ndarray]:
    pool, capacity, entered = np.empty(0, np.int64), min_pool_size, 0
    for nth in itertools.count():
        wanted = entered + capacity - len(pool)
        pool, entered = np.append(pool, np.arange(entered, min(wanted, size))), min(wanted, size)
        pool = pool[permute(np.arange(len(pool)), len(pool), "pool", seed, nth)]
        served = len(pool) if size < wanted else max(capacity // 8, 1)
        yield pool[:served]
        if size < wanted:
            return
        pool, capacity = pool[served:], min(capacity + 4 * served, pool_size)


def _replay(run: Run, facts: Facts, starts: list[list], steps_done: int) -> None:
    """Lay out the epochs that have begun. Each had the same rows, in the order that `Order` still gives."""
    first, number, stop = starts[-1][:3]
    if stop is not None:
        first, number = stop, number + 1
    if starts[0][2] is not None:
        run.history.origin = starts[0][1] + 1, starts[0][2]
    run.stages.extend([Stage(0, first, max(number - 1, 0), 0)] * bool(first))
    for epoch in itertools.count(number):
        if run.steps >= steps_done:
            return
        if run.stream:
            _replay_stream(run, facts, epoch, epoch - number, steps_done)
        else:
            run.add_epochs(epoch, draws_on=False)


def _replay_stream(run: Run, facts: Facts, epoch: int, nth: int, steps_done: int) -> None:
    """Add a stream's nth epoch. Its steps were all full, so the last took rows of the next pass, if it has run."""
    stream, size, batch, first_order = run.stream, run.table.size, facts["global_batch"], first_pass(facts)
    assert stream and first_order
    taken = run.phase_steps[0] * batch
    spare = min((nth + 1) * (taken - size), batch - 1) if run.steps + run.phase_steps[0] > steps_done else 0
    passes = range(nth * taken // size, (nth + 1) * taken // size + 1)

    def compute() -> Iterator[dict[str, np.ndarray]]:
        orders = (stream.shuffled(size, each) if each else first_order(size) for each in passes)
        rows = np.concatenate(list(itertools.chain(*orders)))[nth * taken - passes.start * size :][
            : taken - max(spare, 0)
        ]
        yield {"picks": run.table.picks(rows), "bounds": np.arange(0, taken + 1, batch).clip(max=len(rows))}

    key = digest("stream", run.table.key, facts["first_pass"], batch, taken, nth, spare)
    order = run.history.store.get(key, compute, picks=np.int64, bounds=np.int64, cuts=np.int64)
    run.append(order, Stage(0, 0, epoch, run.steps, parts=run.own_parts))


def _import_seen(run: Run, checkpoint: Checkpoint) -> Facts:
    """Add a stage of unknown steps that have served what the file says. Return the facts that only the file has."""
    path = checkpoint.folder / _SEEN_FILE
    data = path.read_bytes() if path.exists() else None
    if data is None or digest(data=data) != checkpoint.facts["seen"]:
        raise ValueError(
            f"The record of what was seen, {printable(str(path))}, is {'missing' if data is None else 'damaged'}. "
            "Restore it, or resume from another checkpoint."
        )
    header, *arrays = np.load(io.BytesIO(data)).values()
    fields, served, present, positions = json.loads(header.tobytes()), [], [], 0
    step, epoch, _, begins, phase, tokens = fields["start"]
    if "refusal" in fields["settings"]:
        run.stages.append(Stage(0, step, epoch, begins, phase))
        return {"checksums": fields["files"]}
    for at, count in enumerate(fields["sources"].values()):
        keys, lengths, starts, stops = arrays[6 * at : 6 * at + 4]
        edges = offsets(lengths)
        sections = structured(SECTION, len(keys), key=keys, start=edges[:-1], length=lengths).compress(lengths > 0)
        served.append(named(sections, starts, stops))
        present.append(named(sections, edges[:1], edges[count : count + 1]))
        positions += int(edges[count])
    key = digest(checkpoint.facts["seen"], [source.documents.stored.key for source in run.table.sources])
    refer = partial(_stored_names, run, key)
    start = {
        "step": 0,
        "parts": [],
        "names": [None] if fields["settings"]["names"] == ["0"] else list(fields["sources"]),
        "positions": positions,
        "trained": refer("trained", partial(_translated, run, present)),
        "known": refer("known", partial(_in_unchanged_files, run, set(fields["files"].values()))),
    }
    run.history.starts.append(start)
    content = refer("served", partial(_translated, run, served))
    run.stages.append(Stage(0, step, epoch, begins, phase, served=content, tokens=tokens))
    return {"checksums": fields["files"], "fixed settings": differences(fields["settings"], _fixed_settings(run.table))}


def _stored_names(run: Run, key: str, name: str, names: Callable[[], Iterator[np.ndarray]]) -> Reference:
    stored = run.history.store.get(digest(key, name), lambda: ({"names": each} for each in names()), names=NAMED)
    return run.history.refer(stored, "names")


def _translated(run: Run, old: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Find ranges of old sections in today's corpora, and name them by today's sections. Copies count separately."""
    corpora = list(
        {
            source.documents.key + str(name): source.documents
            for name, source in zip(run.table.names, run.table.sources, strict=True)
        }.values()
    )
    origins = offsets([documents.length + 1 for documents in corpora])
    wanted = (
        named(sections, sections["start"], sections["start"] + sections["length"], int(origin))
        for documents, origin in zip(corpora, origins, strict=False)
        for sections in _old_sections(documents)
    )
    count = partitions_for(run.table.sources, sum(map(len, old)))
    for ranges in tally(run.history.store, itertools.chain(old, wanted), count, every_copy=False):
        ranges = ranges.repeat(ranges["count"])
        owners = origins.searchsorted(ranges["start"], "right") - 1
        for at in np.unique(owners).tolist():
            own = ranges.compress(owners == at)
            yield named(sections_of(corpora[at]), own["start"] - origins[at], own["stop"] - origins[at])


def _in_unchanged_files(run: Run, checksums: set[int]) -> Iterator[np.ndarray]:
    for documents in (source.documents for source in run.table.sources):
        now, origins = documents.file_checksums(), range(len(documents.index.whole.origins))
        is_unchanged = np.array([now.get(documents.file_of(origin)) in checksums for origin in origins])
        for table in (documents.table[block] for block in blocks(len(documents))):
            table = table.compress(is_unchanged[table["origin"]])
            yield named(sections_of(documents), table["start"], table["start"] + table["width"])


def _old_sections(documents: Documents) -> Iterator[np.ndarray]:
    """Yield the sections as state 3 hashed them: as int64 with their special tokens, and a record with both entries."""
    for block in blocks(len(documents)):
        table, spans = documents.table[block], documents.whole(block)
        if isinstance(documents, Texts):
            edges = {
                at: _old_edges(documents, block.start + at) for at in np.flatnonzero(table["width"] > 8192).tolist()
            }
            counts = np.ones(len(spans), np.int64)
            counts[list(edges)] = [len(each) - 1 for each in edges.values()]
            spans, firsts = spans.repeat(counts), offsets(counts)
            for at, own in edges.items():
                divided = spans[firsts[at] : firsts[at + 1]]
                divided["start"], divided["stop"] = own[:-1], own[1:]
        sizes = lengths_of(spans) if isinstance(documents, Texts) else table["size"] + table["other"]
        sections = structured(SECTION, len(spans), start=documents.positions(spans)[0], length=lengths_of(spans))
        for some in blocks_by_sum(sizes, 1 << 20):
            if isinstance(documents, Texts):
                ids, more = documents.read(spans[some]), np.zeros(1, np.uint64)
            else:
                ids = documents.tokens(table["first"][some], table["first"][some] + sizes[some]).astype(np.int64)
                more = table["size"][some].astype(np.uint64)
            keys = [
                xxhash.xxh3_64_intdigest(ids[a:b].data) for a, b in itertools.pairwise(offsets(sizes[some]).tolist())
            ]
            sections["key"][some] = np.array(keys, np.uint64) + more
        yield sections


def _old_edges(documents: Texts, number: int) -> list[int]:
    """Return the edges of a long document's sections, which a hash of the last 8 ids decided."""
    width, found, longest = int(documents.table["width"][number]), [np.zeros(1, np.int64)], 1 << 20
    for begin in range(7, width, longest):
        span = structured(SPAN, 1, document=number, start=begin - 7, stop=min(begin + longest, width))
        hashes = documents.read(span).astype(np.uint32)
        for shift, factor in (1, 0x9E3779B1), (2, 0x85EBCA77), (4, 0xC2B2AE3D):
            hashes = hashes[shift:] + hashes[:-shift] * np.uint32(factor)
        found.append(begin + 1 + np.flatnonzero(hashes * np.uint32(0x27D4EB2F) < 1 << 21))
    places = np.concatenate(found)
    edges = [0, *places[1:][(np.diff(places) >= 256) & (width - places[1:] >= 256)].tolist(), width]
    return [*(at for start, stop in itertools.pairwise(edges) for at in range(start, stop, longest)), width]


def _fixed_settings(table: Table) -> Facts:
    """Return what must stay the same through a change, as state 3 spelt it."""
    found = {"tokenizer": table.corpora[0].vocabulary_key}
    for name, source in zip(table.names, table.sources, strict=True):
        corpus = source.documents.corpus
        splits = (str(each).replace(', by="row"', "") if each.by else "by content" for each in source.splits)
        own: Facts = {
            "split": "".join(splits) or None,
            "set of special tokens": str(_shape(source)[3:]) if isinstance(source, TextSource) else None,
            "chat template, train_on or source_prefix": corpus.builder_key,
            **({"sample_by": corpus.sample_by} if has_plain_text(source) else {}),
        }
        found |= {key if name in (None, "0") else f"{key} in source {name}": value for key, value in own.items()}
    return found


def _corrections(stored: Facts, table: Table) -> str:
    """Name what may have changed this kind of row since the release that saved a checkpoint."""
    if any(split.by is None for source in table.sources for split in source.splits):
        return _BY_ROW
    is_chat = any(isinstance(source, ChatSource) for source in table.sources)
    applies = {
        _SINCE_0_1: stored["version"] == 1,
        _CHAT_SINCE_0_2: is_chat and stored["version"] < 3,
        _CHAT: is_chat,
        _PAIRS: table.kind == PAIR_ROWS,
        _MASKED: table.kind == MASKED_ROWS,
        _AGAINST: any(each.reason == DUPLICATES for source in table.sources for each in source.filters),
    }
    found = "; ".join(text for text, holds in applies.items() if holds)
    return found and f"If you changed nothing, the cause is a correction since the release that saved it: {found}."


def _has_first_rows(facts: Facts, table: Table) -> bool:
    """Compare a stream whose checkpoint is older than the end of tokenizing. What cannot be compared passes."""
    if "tokenized" not in facts or not isinstance(table, TextSource):
        return facts.get("files") in (None, size_of_files(table))
    checksum = table.documents.index.checksum_of_first(facts["tokenized"][1])
    first_rows = digest(checksum, table.kind.name, _shape(table), max(table.options.min_tokens, 1))
    is_corrected = table.documents.table["other"].any()
    return (facts["files"], facts["first_rows"]) == (size_of_files(table), first_rows) and not is_corrected


def _fingerprints(table: Table) -> list[str]:
    """Return, for each phase, the fingerprint that state 3 and earlier would have stored if it were the last."""
    base, keys, chosen = base_of(table), list[tuple](), table
    while isinstance(chosen, Selection):
        keys, chosen = [tuple(chosen.choice), *keys], chosen.whole
    rows = None if base is table else rows_in_base(table, np.arange(table.size))
    if any(split.by is None for source in table.sources for split in source.splits):
        return [""]
    if isinstance(base, Source):
        return [digest(table.size, table.kind.name, _identity(base, rows), _document_keys(base) + keys)]
    if not isinstance(base, MixTable):
        return [""]
    phases = base.counts.tolist()
    if rows is not None:
        found = {at: len(own) for at, _, own in base.by_part(rows)}
        phases = [[found.get(at, 0) for at in range(len(base.parts))]]
    parts, result = {at: _fingerprints(base.parts[at])[-1] for at in base.used}, []
    for count in range(1, len(phases) + 1):
        used = [at for at in base.used if any(each.shares is None or each.shares[at] for each in base.phases[:count])]
        counts = [np.trim_zeros(each, "b") for each in phases[:count]]
        identity = [parts[at] for at in used], counts[0], base.seed, *counts[1:]
        result.append(digest(sum(map(sum, counts)), table.kind.name, identity, keys))
    return result


def _identity(source: Source, rows: np.ndarray | None) -> tuple:
    checksum = source.documents.index.checksum
    if isinstance(source, ChatSource):
        return "chat", checksum, source.longest, len(source.plan.arrays["spans"])
    if isinstance(source, TextSource):
        is_whole = source.with_options(chunking="split").kept_spans()
        identity = checksum, _shape(source), sum(int(lengths_of(spans).sum()) for spans in is_whole)
        lends = not source.options.overlap and any(spans["context"].any() for spans in source.row_spans())
        return (*identity, "lent tokens") if lends else identity
    lengths = source.lengths(numbers_in(slice(0, source.size)) if rows is None else rows)
    pairs = checksum, source.documents.specials, int(lengths.max(initial=0)), int(lengths.sum())
    return pairs if source.limits[0] == source.limits[1] else (*pairs, source.limits)


def _shape(source: TextSource) -> tuple:
    wrapping = source.kind.wrapping(source.documents.corpus.specials[0])
    return source.options.chunking, source.longest, source.options.overlap, source.documents.specials[:2], wrapping


def _document_keys(source: Source) -> list[Any]:
    keys: list[Any] = [tuple(split[:3] if split.by == "document" else split) for split in source.splits]
    if source.leftovers["tokens"].get(DUPLICATES):
        is_held = np.zeros(len(source.documents), bool)
        for spans in source.spans():
            is_held[spans["document"]] = True
        keys.append(("deduplicated", digest(data=np.packbits(is_held).tobytes())))
    return keys
