"""The error for a record that cannot be read."""

SKIP_REMEDY = 'Fix the record, or pass on_bad_record="skip".'


class BadRecordError(ValueError):
    """A record that cannot be used. `line` is 1-based; in a format without lines it is the record's number."""

    def __init__(self, file: str, line: int, cause: str, remedy: str = SKIP_REMEDY) -> None:
        super().__init__(file, line, cause, remedy)
        self.file, self.line, self.cause, self.remedy = file, line, cause, remedy

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}: {self.cause}. {self.remedy}"

    def moved(self, lines: int) -> "BadRecordError":
        """The same error further down the file: a part of a file counts lines from its own start."""
        return BadRecordError(self.file, self.line + lines, self.cause, self.remedy)
