"""Memos that version 0.1.0 wrote. They have no check value, and for some inputs they hold a wrong result.

One that is certainly right gains a check value. Any other counts as missing, so its files are read once more, and the
pieces that are right are found again by their content. The summaries of 0.1.0 are always made anew from the memos.
"""

from hf_multifile.cache.folder import Cache
from hf_multifile.cache.schema import Memo, Run
from hf_multifile.cache.tasks import Task
from hf_multifile.reading.reader import PartReader


def upgrade(cache: Cache, tasks: list[Task], reader: PartReader, special_ids: list[int]) -> None:
    """For a tokenizer whose ids 0.1.0 always got right."""
    for task in tasks:
        memos: list[Memo] = []
        while (not memos or not memos[-1].last) and (memo := cache.read_unchecked(task.key, len(memos))):
            memos.append(memo)
        if memos and memos[-1].last and _is_right(task, memos, cache, reader):
            for number, memo in enumerate(memos):
                memo.stretch.openers = cache.openers(memo.stretch.runs, special_ids)
                cache.write(memo, task.key, number)


def _is_right(task: Task, memos: list[Memo], cache: Cache, reader: PartReader) -> bool:
    sizes = (stamp[0] for stamp in task.stamps)
    if not all(map(reader.reads_as_first_released, task.files, sizes)):
        return False
    return all(
        not stretch.bad
        and sum(run.entries for run in stretch.runs) == sum(origin.entries for origin in stretch.origins)
        and all(_fits_its_piece(run, cache) for run in stretch.runs)
        for stretch in (memo.stretch for memo in memos)
    )


def _fits_its_piece(run: Run, cache: Cache) -> bool:
    """By the piece's index. Its tokens are not read."""
    piece = cache.open_piece(run.piece)
    if piece is None or not 0 <= run.first <= run.first + run.entries < len(piece.starts):
        return False
    return piece.count(run.first, run.first + run.entries) == (run.tokens, run.eos)
