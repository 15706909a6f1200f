"""Applies one rule: a conversation of which a part would be lost is a bad record, unless `ignore_parts` lists it."""

import json

from hf_multifile.chat.messages import LEFT_OUT, Finding
from hf_multifile.reading.records import Problem, fold

_OPTIONAL_PARTS = ("system", "tools", "reasoning")  # the kinds of finding that `ignore_parts` names as they are
_REASONS = {  # by the kinds of finding that it names by their key
    "label": "which does not say that the answer is good",
    "preference": "as preference data does",
    "media": "but only text is trained on",
    "ignored": "which is not used where it stands",
}
_SKIP = 'To leave such records out, pass on_bad_record="skip".'
NOTHING_TO_SCORE = Problem(
    "it has nothing to score", f'An answer is a message of the role "assistant", with a weight other than 0. {_SKIP}'
)


def problem_with(findings: list[Finding], ignored: list[str]) -> Problem | None:
    """Return what is wrong with a conversation that has these findings, or None if it loses only `ignored` parts."""
    unprinted, causes, remedies, parts = [], [], [], []
    for kind, name in findings:
        part = kind if kind in _OPTIONAL_PARTS else fold(name)
        if kind == LEFT_OUT:
            unprinted.append(name)
        elif part in ignored:
            continue
        elif kind in _OPTIONAL_PARTS:
            unprinted.append(name)
            parts.append(part)
        elif kind in _REASONS:
            causes.append(f'it has the key "{name}", {_REASONS[kind]}')
            remedies += [f'To keep the good answers, pass filters="{name}==true".'] if kind == "label" else []
            parts.append(part)
    if unprinted:
        causes.insert(0, f"the template does not print {' or '.join(unprinted)}")
        remedies.insert(0, "Pass a chat_template= that does.")
    if not causes:
        return None
    if not any(kind == LEFT_OUT for kind, _ in findings):
        listed = json.dumps(list(dict.fromkeys([*ignored, *parts])))
        remedies.append(f"To train without that, pass ignore_parts={listed}.")
    return Problem(", and ".join(causes), " ".join([*remedies, _SKIP]))
