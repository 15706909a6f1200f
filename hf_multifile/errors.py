"""Tells three kinds of failure apart: a bad record, a bad file, and a fault of the machine or the network."""

import errno
import traceback
from concurrent.futures import CancelledError

SKIP_REMEDY = 'Fix the record, or pass on_bad_record="skip".'


class BadRecordError(ValueError):
    """Reports a record that cannot be used. `line` counts from 1; a format without lines counts its records."""

    def __init__(self, file: str, line: int, cause: str, remedy: str = SKIP_REMEDY) -> None:
        super().__init__(file, line, cause, remedy)
        self.file, self.line, self.cause, self.remedy = file, line, cause, remedy

    def __str__(self) -> str:
        return printable(f"{self.file}, line {self.line}: {self.cause}. {self.remedy}")

    def moved(self, lines: int) -> "BadRecordError":
        """Return this error with `lines` added to its line number, since a part counts lines from its own start."""
        return BadRecordError(self.file, self.line + lines, self.cause, self.remedy)


class BadFileError(OSError, ValueError):
    """Reports a file that is bad as a whole. `cause` follows its name in the message, as in "a.txt is empty"."""

    def __init__(self, file: str, cause: str, remedy: str) -> None:
        super().__init__(printable(f"{file} {cause}. {remedy}"))
        self.file, self.cause, self.remedy = file, cause, remedy

    def __reduce__(self) -> tuple:
        return BadFileError, (self.file, self.cause, self.remedy)


class DamagedPieceError(OSError):
    """Reports a piece of the token cache whose bytes are wrong, as opposed to one that cannot be read just now."""


def bad_file(file: str, line: int, cause: str, remedy: str) -> BadRecordError | BadFileError:
    """Return the error for a file that on_bad_file could skip. Pass line 0 if no particular line is at fault."""
    remedy = f'{remedy} To go on without the file, pass on_bad_file="skip".'
    return BadRecordError(file, line, cause, remedy) if line else BadFileError(file, cause, remedy)


def damaged(file: str, error: Exception) -> BadFileError:
    return BadFileError(file, f"cannot be read to its end ({error})", "Fetch it again.")


def fault_behind(error: BaseException | None) -> BaseException | None:
    """Return the machine or network fault among an error and its causes, or None. Libraries report many as damage."""
    while error is not None:
        if isinstance(error, ConnectionError | TimeoutError | MemoryError | CancelledError):
            return error
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # a damaged offset gives EINVAL
            return error
        error = error.__cause__ or _replaced_by(error)
    return None


def _replaced_by(error: BaseException) -> BaseException | None:
    """Return an error's context, unless that was caught further up, as by a user who calls us from `except`."""
    caught = error.__context__ and error.__context__.__traceback__
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return error.__context__ if caught and caught.tb_frame in frames else None


def printable(text: str) -> str:
    """Escape control characters, so that a file's name or content cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def encodable(text: str) -> str:
    """Escape the bytes of a file's name that are no UTF-8, which Arrow and strict JSON parsers refuse."""
    return text.encode(errors="backslashreplace").decode()
