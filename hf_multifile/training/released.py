"""Names the corrections that may have changed a run's rows since an earlier release saved its checkpoint."""

from typing import Any

from hf_multifile.data.collators import MASKED_ROWS, PAIR_ROWS
from hf_multifile.data.mix import whole_tables
from hf_multifile.data.rows import Rows, table_of
from hf_multifile.training.order import Facts

# A checkpoint stores this number. Raise it with each correction that changes rows, and name the correction below.
CORRECTIONS = 1
_MARK = "_seeded_by_flags"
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


def note_seeded(stream: Any) -> None:
    """Mark a stream to which version 0.1.0 would have given the seed 0. Its checkpoints hold no seed."""
    setattr(stream, _MARK, True)


def was_seeded(stream: Any) -> bool:
    return hasattr(stream, _MARK)


def corrections_since(stored: Facts, dataset: Rows) -> str:
    """Return a sentence that names the corrections to this kind of row since a checkpoint, or "" if there are none."""
    if stored.get("corrections") == CORRECTIONS:
        return ""
    table = table_of(dataset)
    is_chat = any(each.has_masks for each in whole_tables(table))
    applies = {
        _SINCE_0_1: stored["version"] == 1,
        _CHAT_SINCE_0_2: is_chat and stored["version"] < 3,
        _CHAT: is_chat,
        _PAIRS: table.kind == PAIR_ROWS,
        _MASKED: table.kind == MASKED_ROWS,
    }
    if not (found := "; ".join(text for text, holds in applies.items() if holds)):
        return ""
    return f"If you changed nothing, the cause is a correction since the release that saved it: {found}."
