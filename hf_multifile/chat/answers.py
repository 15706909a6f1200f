"""Finds the assistant's answers in a rendered conversation, each from its header through the token that ends its turn.

First it finds where each message's own texts end. It looks for headers and endings only from there on, so a message
that quotes them moves nothing. To find those ends it renders the conversation again, with a marker after each text. The
positions are right if that render equals the first one once the markers are removed. A marker that is not printed shows
that the template drops its text.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from hf_multifile.chat.messages import LEFT_OUT, REASONING_KEYS, Conversation, Finding, Message
from hf_multifile.chat.template import UnknownTurns
from hf_multifile.chat.turns import TAG, THINKING, TurnFormat

TextEnd = tuple[int, int]  # a position in the render, and the index of the message whose text ends there
_Render = Callable[[list[Message]], str]
_Locate = Callable[[str, bool], int | None]  # takes a text and whether it is an answer's; returns where its marker goes
_INNER_RESULT = -1  # in place of a message's index, for a tool's result that lies inside an assistant's message
_TAGS = re.compile(TAG)
_TRAILING_COMMAND = re.compile(rf"(?:{TAG}|/\w+)$")
_LONGEST_COMMAND = 64

_CONTENTS = {  # what is lost with a message's content, by its role
    "user": Finding(LEFT_OUT, "a turn of the user"),
    "assistant": Finding(LEFT_OUT, "an answer's text"),
    "tool": Finding(LEFT_OUT, "a tool result"),
    **dict.fromkeys(("system", "developer"), Finding("system", "the system message")),
}
_CALL, _TOOLS = Finding(LEFT_OUT, "a tool call"), Finding("tools", "its tools")
# These are keys of a message that only some templates print.
_RARE_KEYS = {"function_calls": _CALL, "refusal": _CONTENTS["assistant"], "functions": _TOOLS, "tools": _TOOLS}
_REASONING = Finding("reasoning", "its reasoning")


class Answer(NamedTuple):
    """Locates an answer in the render. A message has two if the template puts a tool's result inside it."""

    message: int
    start: int
    stop: int
    is_open: bool  # whether it is a last turn that nothing ends


@dataclass(slots=True)
class _Turn:
    """Locates one message as the template prints it. A message without any text has no positions."""

    index: int
    message: Message
    first: int | None = None  # where its first text ends
    last: int | None = None  # where its last text ends
    limit: int = 0  # where the next text of another message ends, or else the render


def find_answers(text: str, messages: list[Message], ends: list[TextEnd], turn_format: TurnFormat) -> list[Answer]:
    """Return the answers in the render `text`. Raise UnknownTurns if one has no header, or no ending."""
    turns = _turns(messages, ends, len(text))
    answers, cursor = [], 0
    for at, turn in enumerate(turns):
        if turn.message["role"] != "assistant":
            cursor = cursor if turn.last is None else turn.last
            continue
        following = turns[at + 1] if at + 1 < len(turns) else None
        start = _answer_start(text, cursor, turns[at - 1] if at else None, turn, turn_format)
        stop = None if start is None else _answer_stop(text, max(start, turn.last or 0), turn, following, turn_format)
        is_open = stop is None and turn.limit == len(text) and all(each.last is None for each in turns[at + 1 :])
        if start is not None and (stop is not None or is_open):
            cursor = len(text) if stop is None else stop
            answers.append(Answer(turn.index, start, cursor, is_open))
        elif turn.last is not None or (start is not None and following and following.message["role"] != "assistant"):
            what = "header before" if start is None else "known token at the end of"
            raise UnknownTurns(f"the template puts no {what} the answer in message {turn.index + 1}")
    return answers


def _turns(messages: list[Message], ends: list[TextEnd], limit: int) -> list[_Turn]:
    """Group adjacent ends of one message into a turn, in the render's order. Add the messages that have no text."""
    turns: list[_Turn] = []
    for position, index in ends:
        if turns and turns[-1].index == index:
            turns[-1].last = position
        else:
            message = {"role": "tool"} if index == _INNER_RESULT else messages[index]
            turns.append(_Turn(index, message, position, position))
    for index in sorted(set(range(len(messages))).difference([index for _, index in ends])):
        after_previous = max((at + 1 for at, turn in enumerate(turns) if turn.index == index - 1 >= 0), default=0)
        turns.insert(after_previous, _Turn(index, messages[index]))
    for turn in reversed(turns):
        turn.limit = limit
        limit = limit if turn.first is None else turn.first
    return turns


def _answer_start(text: str, cursor: int, previous: _Turn | None, turn: _Turn, turn_format: TurnFormat) -> int | None:
    """Return the position after the turn's header, or after the whole generation prompt if the turn starts with it."""
    role = previous.message["role"] if previous else "user"
    limit = turn.limit if turn.first is None else turn.first
    for header, prefill in turn_format.openings.get(role) or turn_format.openings["user"]:
        # If only a result's end tag opens the answer, an empty result adds one more such tag, so take the last.
        takes_last = role == "tool" and previous and previous.last is None and turn_format.header not in header
        if (at := (text.rfind if takes_last else text.find)(header, cursor, limit)) >= 0:
            at += len(header)
            return at + len(prefill) if text.startswith(prefill, at) else at
    return cursor if role == "assistant" and turn.first is not None else None  # the template has joined two answers


def _answer_stop(text: str, after: int, turn: _Turn, following: _Turn | None, turn_format: TurnFormat) -> int | None:
    """Return the position after the token that ends the turn, or None if there is no such token."""
    has_calls = bool(turn.message.get("tool_calls"))
    for ending in (turn_format.call_ending, turn_format.ending) if has_calls else (turn_format.ending,):
        if found := ending.search(text, after, turn.limit):
            return found.end()
    if following is None or turn.last is None:
        return None
    if following.message["role"] == "assistant":
        header = text.find(turn_format.header, after, turn.limit)
        return after if header < 0 else header
    found = turn_format.tags.search(text, after, turn.limit) if turn_format.is_open_ended and not has_calls else None
    return found.end() if found else None


def learn_separators(render: _Render, roles: tuple[str, ...]) -> list[str] | None:
    """Return the texts around plain messages of these roles, if the template prints each message once and in order."""
    try:
        text = render([{"role": role, "content": f"qzxj{at}x"} for at, role in enumerate(roles)])
    except Exception:
        return None
    chunks = re.split(r"qzxj(\d+)x", text)
    return chunks[::2] if chunks[1::2] == list(map(str, range(len(roles)))) else None


def ends_by_separators(messages: list[Message], text: str, separators: list[str]) -> list[TextEnd] | None:
    """Find the ends without a second render, if the text is just the separators and the contents, perhaps trimmed."""
    ends, at = [], 0
    for index, message in enumerate(messages):
        if not text.startswith(separators[index], at):
            return None
        at += len(separators[index])
        content = message["content"]
        if not text.startswith(content, at) and not text.startswith(content := content.strip(), at):
            return None
        ends.append((at + len(content.rstrip()), index))
        at += len(content)
    return ends if text[at:] == separators[-1] else None


def ends_by_markers(
    record: Conversation, text: str, render: Callable[..., str], turn_format: TurnFormat | None
) -> tuple[list[TextEnd] | None, list[Finding]]:
    """Render with markers, and return the ends, and a finding for each kind of part whose marker is not printed.

    If the markers change the render, try them in less disturbing places. If they still do, the ends are None.
    """
    stem = next(stem for size in itertools.count() if (stem := "qzxj" + "v" * size) not in text.lower())
    before_commands = partial(_before_commands, turn_format)
    findings: list[Finding] = []
    for locate, marks_all in ((_at_the_end, True), (before_commands, True), (before_commands, False)):
        marker = _Marker(stem, locate, marks_all)
        try:
            marked = render(marker.messages(record.messages), marker.tools(record.tools))
        except Exception:
            continue
        chunks = re.split(rf"{stem}(\d+)x", marked, flags=re.IGNORECASE)
        numbers = list(map(int, chunks[1::2]))
        if "".join(chunks[::2]) == text:
            return list(marker.ends(chunks[:-1:2], numbers)), marker.unprinted(numbers)
        findings = findings or marker.unprinted(numbers)
    return None, findings


class _Mark(NamedTuple):
    """Tells what a marker stands for."""

    message: int | None  # the message whose text ends there; None if it only shows that something is printed
    finding: Finding | None  # what is lost if it is not printed
    counts_once: bool = False  # a call's name does, since its result may repeat it


class _Marker:
    """Copies messages and tools with a marker at the end of each text, and reads those markers in the render.

    A marker is a stem that is not in the text, a number and "x", since letters and digits survive trimming and JSON.
    Without `marks_all` it leaves out those that a template is likeliest to notice: in names, in tools and before tags.
    """

    def __init__(self, stem: str, locate: _Locate, marks_all: bool) -> None:
        self._stem, self._locate, self._marks_all = stem, locate, marks_all
        self._marks: list[_Mark] = []
        self._equal_to: dict[int, list[int]] = {}  # the messages that share the markers of each

    def messages(self, messages: list[Message]) -> list[Message]:
        last = max((at for at, each in enumerate(messages) if each["role"] in ("user", "assistant")), default=0)
        # A template that drops the reasoning of earlier turns means to: at inference the model does not see it either.
        marked: list[Message] = []
        for at, each in enumerate(messages):
            # Equal questions stay equal, since Mistral's templates find the last one by comparing messages.
            first = messages.index(each) if each["role"] == "user" and not self._marks_all else at
            self._equal_to.setdefault(first, []).append(at)
            marked.append(marked[first] if first < at else self._message(each, at, None if at < last else _REASONING))
        return marked

    def tools(self, tools: list[Any] | None) -> list[Any] | None:
        if not tools or not self._marks_all:
            return tools
        mark = partial(self._value, _Mark(None, _TOOLS), False)
        return [_mark_key(tool, ("description", "name"), mark) for tool in tools]

    def ends(self, texts: list[str], numbers: list[int]) -> Iterator[TextEnd]:
        """Yield an end for the marker after each text."""
        seen = Counter[int]()
        for position, number in zip(itertools.accumulate(map(len, texts)), numbers, strict=True):
            message, _, counts_once = self._marks[number]
            if message is not None and not (counts_once and number in seen):
                sharing = self._equal_to.get(message, [message])
                yield position, sharing[min(seen[number], len(sharing) - 1)]
            seen[number] += 1

    def unprinted(self, numbers: list[int]) -> list[Finding]:
        missing = set(range(len(self._marks))).difference(numbers)
        return sorted({finding for number in missing if (finding := self._marks[number].finding)})

    def _new(self, mark: _Mark) -> str:
        self._marks.append(mark)
        return f"{self._stem}{len(self._marks) - 1}x"

    def _message(self, message: Message, at: int, reasoning: Finding | None) -> Message:
        """Return a copy of a message with markers in its content, reasoning, tool calls and tool results."""
        role, marked = message["role"], dict(message)
        is_answer = role == "assistant"
        if is_answer and self._marks_all and _TAGS.search(message.get("content", "")):
            marked["content"] = self._tagged_answer(message["content"], at, reasoning)
        elif "content" in message:
            finding = _CONTENTS.get(role) or Finding(LEFT_OUT, f'a turn of the role "{role:.40}"')
            marked["content"] = self._value(_Mark(at, finding), is_answer, message["content"])
        if (usual := message.get("reasoning_content")) is not None:  # a template prints one of its copies at most
            mark = partial(self._value, _Mark(at, reasoning), is_answer)
            copy = mark(usual)
            marked |= {
                key: copy if message[key] == usual else mark(message[key]) for key in REASONING_KEYS if key in message
            }
        if calls := message.get("tool_calls"):
            marked["tool_calls"] = [call | {"function": self._function(call["function"], at)} for call in calls]
        for key in (key for key in _RARE_KEYS if message.get(key) and self._marks_all):
            marked[key] = self._value(_Mark(None, _RARE_KEYS[key]), is_answer, message[key])
        if isinstance(results := message.get("tool_responses"), list):  # Gemma's
            mark = partial(self._value, _Mark(_INNER_RESULT, _CONTENTS["tool"]), is_answer)
            marked["tool_responses"] = [_mark_key(each, ("response",), mark) for each in results]
        return marked

    def _function(self, function: dict[str, Any], at: int) -> dict[str, Any]:
        """Mark the texts among a call's arguments, or its name if there is none."""
        arguments = self._value(_Mark(at, _CALL), True, function["arguments"])
        if self._marks_all and arguments == function["arguments"]:
            return function | {"name": self._value(_Mark(at, _CALL, counts_once=True), True, function["name"])}
        return function | {"arguments": arguments}

    def _value(self, mark: _Mark, is_answer: bool, value: Any) -> Any:
        """Return a JSON value with a marker in each of its strings. Nothing is lost with a blank one."""
        if isinstance(value, str):
            if (at := self._locate(value, is_answer)) is None:
                return value
            return value[:at] + self._new(mark if at else mark._replace(finding=None)) + value[at:]
        if isinstance(value, list):
            return [self._value(mark, is_answer, item) for item in value]
        if isinstance(value, dict):
            return {key: self._value(mark, is_answer, item) for key, item in value.items()}
        return value

    def _tagged_answer(self, text: str, message: int, reasoning: Finding | None) -> str:
        """Mark an answer's end, and also the text before each tag, since templates cut answers at </think>."""
        tags = list(_TAGS.finditer(text))
        thinking = [tag for tag in tags if THINKING.search(tag[0])]
        opening = thinking[0].start() if thinking and "/" not in thinking[0][0] else 0
        closing = thinking[-1].start() if thinking else 0
        # Between a closing tag and the next opening one lies text of the answer itself.
        between = [(a.end(), b.start()) for a, b in itertools.pairwise(thinking) if "/" in a[0] and "/" not in b[0]]
        end = self._locate(text, True)
        markers = [] if end is None else [(end, self._new(_Mark(message, None)))]
        starts, stops = [0, *(tag.end() for tag in tags)], [*(tag.start() for tag in tags), len(text)]
        for start, stop in zip(starts, stops, strict=True):
            if size := len(text[start:stop].rstrip()):
                is_reasoning = opening < stop <= closing and not any(a < stop <= b for a, b in between)
                finding = reasoning if is_reasoning else _CONTENTS["assistant"]
                markers.append((start + size, self._new(_Mark(None, finding))))
        markers.sort()
        chunks = (text[start:at] + marker for (start, _), (at, marker) in itertools.pairwise([(0, ""), *markers]))
        return "".join(chunks) + text[markers[-1][0] if markers else 0 :]


def _at_the_end(text: str, is_answer: bool) -> int | None:
    """Put the marker before any trailing white space. An empty answer gets none, since many templates test for one."""
    return len(text.rstrip()) or (None if is_answer else 0)


def _before_commands(turn_format: TurnFormat | None, text: str, is_answer: bool) -> int | None:
    """Put the marker before a trailing "</tool_response>", "</think>" or "/nothink", for which some templates test."""
    text = text.rstrip()
    while command := _TRAILING_COMMAND.search(text, max(len(text) - _LONGEST_COMMAND, 0)):
        if turn_format and turn_format.has_delimiter(command[0]):
            break
        text = text[: command.start()].rstrip()
    return len(text) or None


def _mark_key(item: Any, keys: tuple[str, ...], mark: Callable[[Any], Any]) -> Any:
    """Apply `mark` to the first of the keys that a tool or a result has, perhaps nested under "function"."""
    if not isinstance(item, dict):
        return item
    if "function" in item:
        return item | {"function": _mark_key(item["function"], keys, mark)}
    return next((item | {key: mark(item[key])} for key in keys if item.get(key)), item)
