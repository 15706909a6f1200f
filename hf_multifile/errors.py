"""The three sizes of failure: a bad record, a bad file, and a fault of the machine or the network."""

import errno
from concurrent.futures import CancelledError

SKIP_REMEDY = 'Fix the record, or pass on_bad_record="skip".'
SKIP_FILE_REMEDY = 'To go on without the file, pass on_bad_file="skip".'


class BadRecordError(ValueError):
    """A record that cannot be used. `line` is 1-based; in a format without lines it is the record's number."""

    def __init__(self, file: str, line: int, cause: str, remedy: str = SKIP_REMEDY) -> None:
        super().__init__(file, line, cause, remedy)
        self.file, self.line, self.cause, self.remedy = file, line, cause, remedy

    def __str__(self) -> str:
        return printable(f"{self.file}, line {self.line}: {self.cause}. {self.remedy}")

    def moved(self, lines: int) -> "BadRecordError":
        """The same error further down the file: a part of a file counts lines from its own start."""
        return BadRecordError(self.file, self.line + lines, self.cause, self.remedy)


class BadFileError(OSError, ValueError):
    """A file that is bad as a whole, at no particular line. `cause` goes on from its name, as in "is empty"."""

    def __init__(self, file: str, cause: str, remedy: str) -> None:
        super().__init__(printable(f"{file} {cause}. {remedy}"))
        self.file, self.cause, self.remedy = file, cause, remedy

    def __reduce__(self) -> tuple:
        return BadFileError, (self.file, self.cause, self.remedy)


def bad_file(file: str, line: int, cause: str, remedy: str) -> BadRecordError | BadFileError:
    """The error for a file that on_bad_file could skip. Line 0 stands for no particular line."""
    remedy = f"{remedy} {SKIP_FILE_REMEDY}"
    return BadRecordError(file, line, cause, remedy) if line else BadFileError(file, cause, remedy)


def damaged(file: str, error: Exception) -> BadFileError:
    return BadFileError(file, f"cannot be read to its end ({error})", "Fetch it again.")


def fault_behind(error: BaseException | None) -> BaseException | None:
    """The fault of the machine or the network that led to an error. Libraries report many of them as damage."""
    while error is not None:
        if isinstance(error, ConnectionError | TimeoutError | MemoryError | CancelledError):
            return error
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # which a damaged offset gives
            return error
        error = error.__cause__ or error.__context__
    return None


def printable(text: str) -> str:
    """With control characters escaped, so that a file's name or content cannot steer a terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
