"""Learns how a template takes messages and how it prints turns, by rendering short conversations of placeholders.

A template's header is the text with which it opens a turn, and its generation prompt is what it appends to ask for an
answer. What it prints between two placeholders shows both, and the tokens that end a turn.
"""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hf_multifile.chat.messages import Message, ParsedArguments
from hf_multifile.chat.template import UnknownTurns
from hf_multifile.tokens.tokenizer import any_of

TAG = r"<[^<>\s]+>|\[[^\[\]\s\"']+\]|〈[^〈〉\s]+〉"  # the look of a control token, whether or not it is one token
THINKING = re.compile("think|thought|reason|channel", re.IGNORECASE)  # in a tag around reasoning
Opening = tuple[str, str]  # a header, and the rest of the generation prompt, such as "<think>\n"
_RARE_ROLES = {"developer": "system", "ipython": "tool"}  # each with the role that it has where it is not known
_ID = "call00001"  # Mistral wants nine characters
_FUNCTION = {"name": "look_up", "arguments": {"query": "~argument~"}}
_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _ID, "type": "function", "function": _FUNCTION}],
}
_RESULT = {"role": "tool", "content": "~result~", "name": "look_up", "tool_call_id": _ID}
_NUMBER = 7_773_111  # it is the placeholder of a result that is a number
_RESULTS = {dict: {"query": "~result~"}, list: [{"output": "~result~"}], int: _NUMBER, float: float(_NUMBER)}


class MessageForm(NamedTuple):
    """Tells how a template wants messages, where that differs from their standard form."""

    roles: dict[str, str]  # those that it does not know, and what takes their place
    in_parts: bool = False  # whether it wants each content as a list of parts, as vision models do
    arguments_as_text: bool = False
    omits_empty_content: bool = False  # beside tool calls
    result_types: tuple[type, ...] = ()  # those that it prints by itself; any other result becomes JSON text

    def convert(self, messages: list[Message]) -> list[Message]:
        """Return standard messages in this form, except that `wrap` is left to do."""
        return list(map(self._convert, messages))

    def wrap(self, messages: list[Message]) -> list[Message]:
        """Turn each content into a list of one part, if the template wants that."""
        if not self.in_parts:
            return messages
        return [each | {"content": [{"type": "text", "text": each.get("content", "")}]} for each in messages]

    def _convert(self, message: Message) -> Message:
        message = message | {"role": self.roles.get(message["role"], message["role"])}
        if not isinstance(message["content"], self.result_types):
            message["content"] = _as_text(message["content"])
        if calls := message.get("tool_calls"):
            if self.omits_empty_content and not message["content"]:
                del message["content"]
            if self.arguments_as_text:
                message["tool_calls"] = [
                    call | {"function": call["function"] | {"arguments": _as_text(call["function"]["arguments"])}}
                    for call in calls
                ]
        return message


class TurnFormat(NamedTuple):
    """Describes how a template opens and ends an assistant's turn."""

    header: str  # of an answer to a user
    openings: dict[str, list[Opening]]  # by the role before the answer, the likeliest first
    ending: re.Pattern[str]
    call_ending: re.Pattern[str]  # of a turn with tool calls; it never matches if that ends like any other turn
    is_open_ended: bool  # whether the next role's header is what ends a turn
    tags: re.Pattern[str]  # matches control tokens
    stop: str  # what ends a last answer, and so where generating must stop; it may be blank
    call_stop: str  # the same after tool calls

    def has_delimiter(self, text: str) -> bool:
        """Tell whether the text holds something that opens or ends a turn."""
        has_header = any(header in text for (header, _), *_ in self.openings.values())
        return bool(has_header or self.ending.search(text) or self.call_ending.search(text))


def learn_message_form(render: Callable[..., str], source: str) -> MessageForm:
    """Return the form nearest to the standard one in which the template with this `source` prints a message."""
    roles = {role: usual for role, usual in _RARE_ROLES.items() if not re.search(f"[\"']{role}[\"']", source)}

    def prints(form: MessageForm, word: str, *messages: Message) -> bool:
        for start in ([], [_message("system", "system")]):  # a few templates insist on a system message
            with contextlib.suppress(UnknownTurns):
                _between(partial(render, form), [*start, _message("user", "user"), *messages], word)
                return True
        return False

    form, answer = MessageForm(roles), _message("assistant", "answer")
    in_parts = form._replace(in_parts=True)
    form = next((each for each in (form, in_parts) if prints(each, "answer", answer)), form)
    choices = itertools.product((False, True), repeat=2)
    forms = (form._replace(arguments_as_text=as_text, omits_empty_content=omits) for as_text, omits in choices)
    form = next(
        (each for each in forms if prints(each, "argument", _CALL, _RESULT) or prints(each, "argument", _CALL)), form
    )
    taken = tuple(
        kind
        for kind, result in _RESULTS.items()
        if prints(form._replace(result_types=(kind,)), "result", _CALL, _RESULT | {"content": result})
    )
    return form._replace(result_types=taken)


def learn_turn_format(render: Callable[..., str], control_tokens: list[str], eos: str | None) -> TurnFormat:
    """Return the format of the template that `render` applies, or raise UnknownTurns."""
    tags = re.compile("|".join([*map(re.escape, control_tokens), TAG]))
    failures = []
    for has_system in (False, True):  # a few templates insist on a system message
        try:
            return _Probe(render, tags, has_system).turn_format(eos)
        except UnknownTurns as error:
            failures.append(error)
    raise failures[0]


def tokens_around_turns(render: Callable[..., str], control_tokens: list[str]) -> set[str]:
    """Return the control tokens that the template prints in a plain conversation, except those around reasoning."""
    rounds = [_message(role, role) for role in ("user", "assistant") * 2]
    texts = []
    for messages in (rounds, [_message("system", "system"), *rounds]):
        with contextlib.suppress(Exception):  # some templates insist on a system message, and some refuse one
            texts.append(render(messages, add_generation_prompt=True))
    return {token for token in any_of(control_tokens).findall("".join(texts)) if not THINKING.search(token)}


def _as_text(value: Any) -> str:
    if isinstance(value, ParsedArguments):
        return value.text
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _message(role: str, word: str) -> Message:
    return {"role": role, "content": f"~{word}~"}


def _between(
    render: Callable[..., str], messages: list[Message], first: str, second: str | None = None, add_prompt: bool = False
) -> str:
    """Render the messages, and return the text after the placeholder `first`, up to `second` or to the end."""
    try:
        text = render(messages, add_generation_prompt=add_prompt).replace(str(_NUMBER), "~result~")
    except Exception as error:
        raise UnknownTurns(f"the template rejects a plain conversation ({error!r:.200})") from error
    _, found, rest = text.rpartition(f"~{first}~")
    if f"': '~{first}~" in text:
        raise UnknownTurns("the template prints an object as Python spells it")
    if not found or (second and f"~{second}~" not in rest):
        raise UnknownTurns("the template does not print the messages of a plain conversation in their order")
    return rest.partition(f"~{second}~")[0] if second else rest


class _Probe:
    """Renders messages whose texts are placeholders such as "~user~", and reads what is printed between them."""

    def __init__(self, render: Callable[..., str], tags: re.Pattern[str], has_system: bool) -> None:
        self.between, self.tags = partial(_between, render), tags
        self.question = [_message("system", "system")] * has_system + [_message("user", "user")]
        self.answer = _message("assistant", "answer")
        self.second_round = [_message("user", "next"), _message("assistant", "last")]
        self.call = _message("assistant", "reason")  # it stands in for a tool call that the template does not print
        with contextlib.suppress(UnknownTurns):
            self.between([*self.question, _CALL, _RESULT], "argument", "result")
            self.call = _CALL

    def turn_format(self, eos: str | None) -> TurnFormat:
        openings = self.openings()
        header, prefill = openings["user"][0]
        prompt = header + prefill  # some templates always append it
        middle = self.between([*self.question, self.answer, *self.second_round], "answer", "next")
        last = self.between([*self.question, self.answer], "answer").removesuffix(prompt)
        is_open_ended = not last.strip()
        endings, call_endings = self.endings(middle, last), []
        stop = last.strip() if last.strip() in endings else min(endings)  # there are two if a last turn has its own
        with contextlib.suppress(UnknownTurns):
            middle = self.between([*self.question, self.call, _RESULT], "argument", "result")
            if not any(ending in middle for ending in endings):
                last = self.between([*self.question, self.call], "argument").removesuffix(prompt)
                call_endings = self.call_endings(middle, last, is_open_ended)
        ending = any_of(endings | {eos} if eos else endings)
        call_stop = next(filter(self.ends_all_calls, call_endings), stop)
        return TurnFormat(header, openings, ending, any_of(call_endings), is_open_ended, self.tags, stop, call_stop)

    def openings(self) -> dict[str, list[Opening]]:
        """Return what opens an answer after a user's message and, where the template allows, a system's or tool's."""
        separators = self.before_answer(self.question, "user")
        for answer in (self.answer | {"reasoning_content": "~reason~", "thinking": "~reason~"}, self.call):
            with contextlib.suppress(UnknownTurns):
                separators.append(self.between([*self.question, answer], "user"))
        usual = self.opening(self.question, "user", separators)
        openings = {"user": [usual]}
        system, tool_use = [_message("system", "system")], [*self.question, self.call, _RESULT]
        for role, word, messages in (("system", "system", system), ("tool", "result", tool_use)):
            with contextlib.suppress(UnknownTurns):
                openings[role] = [self.opening(messages, word, self.before_answer(messages, word)), usual]
        with contextlib.suppress(UnknownTurns):  # in some templates the answer follows right after a result's end tag
            two_results = [*tool_use, _RESULT | _message("tool", "next")]
            end = self.common_start([self.between(two_results, "result", "next"), self.between(two_results, "next")])
            openings.get("tool", []).extend((tag, "") for tag in self.tags.findall(end)[-1:])
        return openings

    def before_answer(self, messages: list[Message], word: str) -> list[str]:
        """Return the text between the placeholder `word` and an answer that is the last one, and one that is not."""
        return [self.between([*messages, self.answer, *rest], word, "answer") for rest in ([], self.second_round)]

    def opening(self, messages: list[Message], word: str, separators: list[str]) -> Opening:
        """Divide the generation prompt after `messages`: its header is what all `separators` before answers share."""
        prompt, shared = self.between(messages, word, add_prompt=True), self.common_start(separators)
        if prompt == self.between(messages, word) and shared.startswith(prompt) and shared[len(prompt) :].strip():
            prompt = self.before_thinking(shared)  # the template has no generation prompt, but it has a header
        header = self.before_thinking(self.common_start([prompt, *separators]))
        prefill = prompt[len(header) :]
        if first := self.tags.search(header):  # it ends the message before, and may differ after other content
            header = header[first.end() :] if header[first.end() :].strip() else header[first.start() :]
        if not header.strip():
            raise UnknownTurns("the template puts nothing between a message and its answer")
        return header.lstrip(), prefill

    def endings(self, middle: str, last: str) -> set[str]:
        """Return what may end an answer, from the text after one in the `middle` and after the `last` one."""
        shared, first = self.common_start([middle, last]), self.tags.search(middle)
        if shared.strip():
            return {shared.strip()}
        if not first and not middle.strip():
            raise UnknownTurns("the template puts nothing between an answer and the next message")
        return {first[0] if first else shared or middle.strip(), last.strip()} - {""}

    def call_endings(self, middle: str, last: str, is_open_ended: bool) -> list[str]:
        """Return the tag that ends a tool call, if any, from the text before its result and after a `last` call."""
        shared = self.common_start([middle, last])
        if is_open_ended or last[len(shared) :].strip():
            return self.tags.findall(middle[len(shared) :])[:1]
        return self.tags.findall(shared)[-1:]

    def ends_all_calls(self, ending: str) -> bool:
        """Tell whether a turn's calls have this ending once, and not each of them. Some templates allow only one."""
        second = _CALL["tool_calls"][0] | {"function": _FUNCTION | {"arguments": {"query": "~second~"}}}
        both = _CALL | {"tool_calls": [*_CALL["tool_calls"], second]}
        with contextlib.suppress(UnknownTurns):
            return ending not in self.between([*self.question, both], "argument", "second")
        return True

    def common_start(self, texts: list[str]) -> str:
        """Return the common prefix of the texts, shortened so that it does not end inside a tag."""
        size = len(os.path.commonprefix(texts))
        inside = (tag.start() for text in texts for tag in self.tags.finditer(text) if tag.start() < size < tag.end())
        return texts[0][: min(inside, default=size)]

    def before_thinking(self, text: str) -> str:
        """Return the text up to a tag such as <think>, which is no part of a header even if every turn has it."""
        return text[: next((tag.start() for tag in self.tags.finditer(text) if "think" in tag[0].lower()), None)]
