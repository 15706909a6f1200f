"""Packing and batch planning."""

from typing import Any

import numpy as np

from benchmarks.measure import GPT2, Results, in_process, measure, timed
from hf_multifile import Batching, MultiFileDataset, TokenBatchSampler, TokenStepSampler, to_hf_dataset
from hf_multifile.data.cutting import pack
from hf_multifile.data.packing import best_fit
from hf_multifile.data.rows import table_of


def _packing(folder: str, tokenizer: Any, pattern: str) -> dict[str, float]:
    from trl import pack_dataset

    def own() -> int:
        return sum(
            len(counts)
            for _, counts in pack(table.kept_spans(), table.geometry, lambda spans: np.concatenate([*spans]))
        )

    def planning(count: int) -> float:
        lengths = np.random.default_rng(0).choice(whole.lengths, count)
        sizes = np.append(np.full((lengths // 2048).sum(), 2048), lengths % 2048)
        sizes = sizes[sizes > 0].astype(np.int16)
        return timed(best_fit, sizes, 2048, repeats=7)[0]

    whole = MultiFileDataset(pattern, tokenizer, 10**7, chunking="split", token_cache_dir=folder)
    documents = to_hf_dataset(whole, cache_dir=folder).select_columns("input_ids")
    dataset = MultiFileDataset(pattern, tokenizer, 2048, chunking="pack", token_cache_dir=folder)
    table = table_of(dataset)
    seconds, rows = timed(own, repeats=7)
    result = {"rows": rows, "seconds": seconds}
    for label, size in ("TRL", 1000), ("TRL in one batch", None):
        options = {"batch_size": size, "keep_in_memory": True, "load_from_cache_file": False}
        peer, packed = timed(pack_dataset, documents, 2048, "bfd_split", options, repeats=3)
        result |= {f"{label} rows": len(packed), f"{label} seconds": peer, f"x {label}": peer / seconds}
    small, large = planning(100_000), planning(1_000_000)
    return result | {"100,000 documents seconds": small, "a million seconds": large, "growth": large / small}


def packing(flags: Any) -> Results:
    return {"packing at 2,048": measure(_packing, GPT2, flags.jsonl).value}


def _planning(typical: int) -> dict[str, float]:
    def plan() -> None:
        sampler.set_epoch(sampler.epoch + 1)
        next(iter(sampler))

    lengths = np.random.default_rng(0).lognormal(np.log(typical), 0.5, 10**7).astype(np.int64).clip(1, 1024)
    sampler = TokenBatchSampler(lengths, Batching(4096))
    seconds, peer = timed(plan, repeats=3)[0], timed(np.argsort, lengths, repeats=3)[0]
    return {"seconds": seconds, "argsort seconds": peer, "planning / argsort": seconds / peer}


def planning(flags: Any) -> Results:
    return {f"planning 10 million rows of about {size} tokens": in_process(_planning, size) for size in (15, 300)}


def _step_planning() -> dict[str, float]:
    lengths = np.random.default_rng(0).lognormal(np.log(20), 0.5, 2 * 10**7).astype(np.int64).clip(1, 1024)
    batching = Batching(4096, tokens_per_step=25_000)
    seconds = timed(lambda: next(iter(TokenStepSampler(lengths, batching, num_replicas=8))), repeats=3)[0]
    peer, sampler = timed(np.argsort, lengths, repeats=3)[0], TokenStepSampler(lengths, batching, num_replicas=8)
    whole = timed(lambda: sum(1 for _ in sampler))[0]
    return {"seconds": seconds, "argsort seconds": peer, "steps": len(sampler), "with every step divided": whole}


def step_planning(flags: Any) -> Results:
    return {"planning 20 million rows in steps of 25,000 tokens, for 8 ranks": in_process(_step_planning)}
