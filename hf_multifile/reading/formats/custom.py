"""A format of the user's own, read by `reader=`."""

from hf_multifile.errors import BadRecordError
from hf_multifile.reading.parts import Findings, Input, Numbered, gathered
from hf_multifile.reading.records import SIDES, pick


def parts(source: Input) -> Findings:
    source = source._replace(columns=source.columns or SIDES)
    return gathered(_records(source), source.columns)


def _records(source: Input) -> Numbered:
    assert source.options.reader
    number = 0
    try:
        for number, record in enumerate(source.options.reader(source.stream, source.name), 1):
            yield number, pick(record, source.columns)
    except Exception as error:
        cause = f"the reader raised {error!r}"
        raise BadRecordError(source.name, number + 1, cause, "Fix the file or the reader.") from error
