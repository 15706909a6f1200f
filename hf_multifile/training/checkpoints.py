"""Decides which checkpoint a run goes on from, and refuses one from which it cannot.

The highest step in a folder is not always the one that is meant. Its save may have been cut short, or it may belong to
a run that the user has abandoned by going back or starting again. So a run puts a file into each checkpoint that it
abandons. The file moves with the folder, and goes when a later run saves over that checkpoint.
"""

import json
import os
import re
import zipfile
from pathlib import Path
from typing import Any

from hf_multifile.errors import printable

STATE_FILE, STATE_KEY = "trainer_state.json", "hf_multifile"
ABANDONED_FILE = "hf_multifile_abandoned.txt"
_ABANDONED_TEXT = (
    "Training went on from another checkpoint, or started anew, so resume_from_checkpoint=True passes over this one.\n"
)
_NAME = re.compile(r"checkpoint-(\d+)")
_WORDS = {"true": True, "yes": True, "false": False, "no": False}  # a flag gives them as text


def checkpoint_to_resume(given: Any, args: Any) -> str | None:
    """Return the folder that a value of `resume_from_checkpoint` means, or None to start anew."""
    if isinstance(given, str) and not os.path.isdir(given):
        given = _WORDS.get(given.lower(), given)
    if not given:
        return None
    last = last_checkpoint(args) if given is True or not _is_whole(Path(given), args) else Path(given)
    if given is True and last is None:
        others = [folder for folder in _checkpoints_in(args.output_dir) if _is_whole(folder, args)]
        remedy = f'To go on with an earlier run, name its checkpoint, such as "{others[-1]}". ' if others else ""
        raise ValueError(
            printable(
                f"No valid checkpoint found in {args.output_dir}: the last run there saved none, or none whole. "
                f"{remedy}To start anew, leave out resume_from_checkpoint."
            )
        )
    if given is not True and last != Path(given):
        cause = "is no whole checkpoint. A save may have been cut short" if os.path.isdir(given) else "is no folder"
        remedy = f'The last whole one is "{last}".' if last else "To start anew, leave out resume_from_checkpoint."
        raise ValueError(printable(f"{given} {cause}. {remedy}"))
    return str(last)


def last_checkpoint(args: Any) -> Path | None:
    """Return the last whole checkpoint of the run that was last trained in `output_dir`."""
    kept = (folder for folder in reversed(_checkpoints_in(args.output_dir)) if not _is_abandoned(folder))
    return next((folder for folder in kept if _is_whole(folder, args)), None)


def require_optimizer_state(folder: Path) -> None:
    """Refuse a checkpoint of weights alone. The Trainer would go on at its step with a new optimizer and schedule."""
    has_own_files = any(folder.glob("*optimizer*")) and (folder / "scheduler.pt").exists()
    if not (has_own_files or any(folder.glob("global_step*"))):  # DeepSpeed keeps both in such a folder
        raise ValueError(
            printable(
                f"{folder} has no state of the optimizer and the schedule, as with save_only_model=True, so the run "
                f'cannot go on from it. To start a new run with its weights, load the model from "{folder}", and '
                "leave out resume_from_checkpoint."
            )
        )


def refuse_stock_choice(resumed: Path | None, args: Any) -> None:
    """Refuse what the stock Trainer does where ours choose better: it takes the highest step, and ignores `args`."""
    if resumed is None and (wanted := args.resume_from_checkpoint):
        wanted = last_checkpoint(args) if _WORDS.get(str(wanted).lower()) else Path(str(wanted))
        if wanted and wanted.is_dir():
            raise ValueError(
                "The stock Trainer ignores resume_from_checkpoint in its arguments, and would start anew over the "
                f'checkpoints. Call train("{printable(str(wanted))}").'
            )
    if resumed and _is_abandoned(resumed) and any(map(resumed.samefile, _checkpoints_in(args.output_dir)[-1:])):
        last = last_checkpoint(args)
        remedy = f'The last run is at "{last}": pass that to train().' if last else "The last run saved none."
        raise ValueError(
            printable(
                f"{resumed} belongs to a run that was abandoned. {remedy} "
                f"To go on with the abandoned run, delete {resumed / ABANDONED_FILE}."
            )
        )


def abandon_others(resumed: Path | None, output_dir: str) -> None:
    """Mark the checkpoints in `output_dir` that do not lead up to the one from which a run starts."""
    folders = _checkpoints_in(output_dir)
    own = next((at for at, folder in enumerate(folders) if resumed and folder.samefile(resumed)), None)
    if own is not None:
        was_abandoned = _is_abandoned(folders[own])  # then the earlier ones may be those of another run
        reclaim(folders[own])
        folders = folders[: own * was_abandoned] + folders[own + 1 :]
    for folder in (folder for folder in folders if not _is_abandoned(folder)):
        before = folder.stat()
        (folder / ABANDONED_FILE).write_text(_ABANDONED_TEXT, "utf-8")
        # `save_total_limit` deletes by age, but goes by step if all are within a second. Either way a marked
        # checkpoint could otherwise outlive the new run's.
        os.utime(folder, (before.st_atime, before.st_mtime - 2))


def reclaim(folder: Path) -> None:
    """Make a checkpoint part of the current run."""
    if _is_abandoned(folder):
        (folder / ABANDONED_FILE).unlink(missing_ok=True)


def begin_save(folder: Path, args: Any) -> None:
    """Remove what would let an older checkpoint in this folder pass for whole while it is half overwritten."""
    (folder / f"rng_state_{args.process_index}.pth").unlink(missing_ok=True)
    if args.should_save:
        (folder / STATE_FILE).unlink(missing_ok=True)
        reclaim(folder)


def _checkpoints_in(output_dir: str) -> list[Path]:
    """List the folders of checkpoints by their steps."""
    found = ((_NAME.fullmatch(path.name), path) for path in Path(output_dir).glob("checkpoint-*") if path.is_dir())
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]


def _is_abandoned(folder: Path) -> bool:
    return (folder / ABANDONED_FILE).exists()


def _is_whole(folder: Path, args: Any) -> bool:
    """Tell whether a save has ended. The first rank writes the state last, but does not wait for the others."""
    try:
        state = json.loads((folder / STATE_FILE).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    ranks = (state.get("stateful_callbacks") or {}).get(STATE_KEY, {}).get("ranks", 0)
    random_states = list(folder.glob("rng_state*.pth"))
    has_every_rank = not random_states or args.save_on_each_node or len(random_states) >= ranks
    return has_every_rank and all(map(zipfile.is_zipfile, random_states))
