"""Brings a record, in any of the usual layouts, to its standard form: messages, tools and the template's variables.

In that form a content is one text, unless it is a tool's result. Calls are wrapped as OpenAI wraps them,
arguments are objects, nothing is null, and an answer that is not scored has the weight 0.
"""

import itertools
import json
import re
from typing import Any, NamedTuple

import orjson

from hf_multifile.reading.json import loads
from hf_multifile.reading.records import fold

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
LEFT_OUT = "left_out"  # the kind of finding for a part that no conversation may lose

_ROLES = ("system", "user", "assistant", "tool")
_ROLE_NAMES = {  # the standard role of each known one; "call" is a turn whose content is a tool call
    **{role: role for role in (*_ROLES, "developer", "ipython")},
    "human": "user",
    **dict.fromkeys(("gpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(("observation", "tool_response", "function", "function_response"), "tool"),
}
_PART_TYPES = {  # the key of a message that each type of part goes to
    **dict.fromkeys(("text", "input_text", "output_text", "refusal"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    **dict.fromkeys(("tool_call", "tool_use"), "tool_calls"),
}
_MEDIA = ("image", "image_url", "audio", "input_audio", "video")
_PART_NOTES = {"cache_control", "citations", "annotations"}  # keys of a part that are for an API, not for the model
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_SWITCHES = ("weight", "loss", "train", "training", "loss_mask", "loss_weight")  # is an answer scored?
_SWITCH_VALUES = {"0": 0, "0.0": 0, "false": 0, "1": 1, "1.0": 1, "true": 1}
_FINER_SWITCHES = ("train_detail", "loss_scale")  # unless they are on or off, they would score only some of an answer

BESIDE = ("system", "history", "tools", "functions", "chat_template_kwargs")  # keys that go with any layout
UNSERVED = {  # keys that change a record's meaning, with the kind of their finding
    **dict.fromkeys(("label", "kto_tag"), "label"),
    **dict.fromkeys(("chosen", "rejected", "rejected_response", "rejected_message", "rejected_messages"), "preference"),
    **dict.fromkeys(("images", "audios", "videos", *_MEDIA), "media"),
    "documents": "ignored",
}
_KEY_KINDS = UNSERVED | dict.fromkeys(BESIDE, "ignored")
KEY_KINDS = ("label", "preference", "media", "ignored", "unused")  # the kinds of finding that name a key
UNREAD = "unread"  # in a record as ChatColumnSet gives it, this key lists the keys whose values were not taken
EMPTY: tuple[Any, ...] = (None, "", [], {}, "[]", "{}")


class BadConversation(ValueError):
    """Says why a record is not a usable conversation."""


class Finding(NamedTuple):
    """Names something that a record holds and its row lacks: a part that the template does not print, or a key."""

    kind: str
    name: str


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    variables: dict[str, Any] | None = None  # of the template
    prompt_messages: int = 0  # how many leading messages are not scored, whatever their role
    is_plain: bool = False  # whether it has no tools, and each message just a role and a text


class Completion(NamedTuple):
    """Holds a prompt and its completion as two strings, which get no template."""

    prompt: str
    completion: str


class ParsedArguments(dict):
    """Holds a call's arguments that came as JSON text, and that text for a template that takes no object."""

    text: str


def to_json(value: Any) -> str:
    """Write a value as JSON, with integers of any size. Raise BadConversation if that fails, as for deep nesting."""
    try:
        try:
            return orjson.dumps(value).decode()
        except TypeError as error:
            if "64-bit" not in str(error):
                raise
            return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise BadConversation(f"it holds what JSON cannot, or is nested too deeply ({error})") from None


def parse(text: str) -> tuple[Conversation | Completion, list[Finding]]:
    """Return the standard form of a text of ChatColumnSet, and a finding for each key that is not used."""
    record, findings = loads(text.encode()), list[Finding]()
    standard = _take_conversation(record, findings)
    unused = [*record.pop(UNREAD, ()), *(key for key, value in record.items() if value not in EMPTY)]
    return standard, findings + [Finding(_KEY_KINDS.get(fold(key), "unused"), key) for key in unused]


def _take_conversation(record: dict[str, Any], findings: list[Finding]) -> Conversation | Completion:
    """Read a record by the first layout that it has, and remove the keys that are used.

    In a table, the keys of the other layouts are null or empty.
    """
    prompt = []
    is_sharegpt = bool(record.get("conversations"))  # other layouts have `tools` as `apply_chat_template` takes them
    if record.get("messages") or record.get("conversations"):
        messages = _take_messages(record, "messages" if record.get("messages") else "conversations", findings)
    elif "completion" in record and "prompt" in record and not record.get("output"):
        if not (_holds_messages(record["prompt"]) or _holds_messages(record["completion"])):
            return Completion(_take_text(record, "prompt"), _take_text(record, "completion"))
        prompt = _take_messages(record, "prompt", findings)
        messages = prompt + _take_messages(record, "completion", findings)
    elif "instruction" in record and "output" in record:
        has_input = record.get("input") not in (None, "")
        instruction = "" if has_input and record["instruction"] is None else _take_text(record, "instruction")
        parts = [instruction, _take_text(record, "input")] if has_input else [instruction]
        question = "\n\n".join(parts if instruction.strip() else parts[-1:])
        history = [] if record.get("history") in EMPTY else _take_messages(record, "history", findings)
        messages = history + _exchange([question, _take_text(record, "output")])
    else:
        raise BadConversation("it has no message")
    if isinstance(record.get("system"), list):  # Anthropic's parts
        record["system"] = _message({"role": "system", "content": record["system"]}, '"system"', findings)["content"]
    if record.get("system") and messages[0]["role"] not in ("system", "developer"):
        messages.insert(0, {"role": "system", "content": _take_text(record, "system")})
        prompt = prompt and [messages[0], *prompt]
    elif record.get("system") == messages[0]["content"]:
        del record["system"]
    tools = _take_tools(record, "tools", wrap=is_sharegpt) or _take_tools(record, "functions", wrap=True)
    variables = _as_object(record.pop("chat_template_kwargs", None) or {}, '"chat_template_kwargs"')
    return Conversation(messages, tools, variables, len(prompt), is_plain=not tools and _are_plain(messages))


def _are_plain(messages: list[Any]) -> bool:
    """Tell whether each message has just a standard role, a string as its content, and perhaps a weight of 0 or 1."""
    for each in messages:
        if type(each) is not dict or type(each.get("content")) is not str or each.get("role") not in _ROLES:
            return False
        if len(each) != 2 and (len(each) != 3 or each.get("weight") not in (0, 1)):
            return False
    return True


def _take_text(record: dict[str, Any], key: str) -> str:
    if not isinstance(value := record.pop(key), str):
        raise BadConversation(f'"{key}" is null' if value is None else f'"{key}" is {value!r:.40}, not text')
    return value


def _holds_messages(value: Any) -> bool:
    """Tell whether a value is a list, or the JSON of messages as CSV holds them. Other JSON is a prompt's text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return False
        return bool(value) and all(isinstance(item, dict) and "role" in item for item in value)
    return isinstance(value, list)


def _decode(value: Any, name: str) -> Any:
    """Parse a string as JSON, and return any other value as it is."""
    if not isinstance(value, str):
        return value
    try:
        orjson.loads(value)  # only this refuses a lone surrogate, and only `loads` keeps an integer over 64 bits
        return loads(value.encode())
    except (ValueError, RecursionError) as error:
        raise BadConversation(f"{name} is text, but not JSON ({error})") from None


def _as_object(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value := _decode(value, name), dict):
        raise BadConversation(f"{name} is {value!r:.40}, not an object")
    return value


def _as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value := _decode(value or [], name) or [], list):
        raise BadConversation(f"{name} is {value!r:.40}, not a list")
    return value


def _take_tools(record: dict[str, Any], key: str, wrap: bool) -> list[Any] | None:
    """Return the tools under a key. With `wrap`, put each bare function into the object that OpenAI has around it."""
    tools = [_as_object(tool, "a tool") for tool in _as_list(record.pop(key, None), f'"{key}"')]
    for at, tool in enumerate(tools):
        schema = tool.pop("input_schema", None)  # Anthropic's tools are always bare
        if schema is not None:
            tool = {key: tool[key] for key in tool if key not in (*_PART_NOTES, "type")} | {"parameters": schema}
        if (
            (wrap or schema is not None)
            and "name" in tool
            and "function" not in tool
            and tool.get("type", "function") == "function"
        ):
            tools[at] = {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
    return tools or None


def _take_messages(record: dict[str, Any], key: str, findings: list[Finding]) -> list[Message]:
    items = _decode(record.pop(key), f'"{key}"')
    if not isinstance(items, list) or not items:
        raise BadConversation(f'"{key}" is {items!r:.40}, not a list of messages')
    if _are_plain(items):  # most are, and need no further look
        return items
    messages: list[Message] = []
    written = enumerate(itertools.chain.from_iterable(map(_exchange, items)), 1)
    for number, item in ((at, each) for at, whole in written for each in _apart_from_results(whole)):
        name = f'message {number} of "history"' if key == "history" else f"message {number}"
        message = item if _are_plain([item]) else _message(item, name, findings)
        last = messages[-1] if messages else {}
        is_alike = last.get("weight", 1) == message.get("weight", 1)
        if message["role"] != "call":
            messages.append(message)
        elif last.get("role") == "assistant" and is_alike and "thinking" not in message:
            last["tool_calls"] = [*last.get("tool_calls", ()), *message["tool_calls"]]  # one turn, written as several
        else:
            messages.append(message | {"role": "assistant"})
    _sort_results(messages)
    return messages


def _apart_from_results(item: Any) -> list[Any]:
    """Return a message of its own for each of Anthropic's `tool_result` parts, and then one for the other parts."""
    parts = item.get("content") if isinstance(item, dict) else None
    if not isinstance(parts, list) or not any(map(_is_result, parts)):
        return [item]
    results = [
        {"role": "tool", "tool_call_id": part.get("tool_use_id"), "content": part.get("content") or ""}
        for part in filter(_is_result, parts)
    ]
    others = list(itertools.filterfalse(_is_result, parts))
    return results + ([item | {"content": others}] if others else [])


def _is_result(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"


def _sort_results(messages: list[Message]) -> None:
    """Put the results of parallel calls into the order of the calls, since most templates print no id."""
    for at, message in enumerate(messages, 1):
        if ids := [call["id"] for call in message.get("tool_calls", ()) if call.get("id") is not None]:
            results = list(itertools.takewhile(lambda each: each["role"] in ("tool", "ipython"), messages[at:]))
            if all(each.get("tool_call_id") in ids for each in results):
                messages[at : at + len(results)] = sorted(results, key=lambda each: ids.index(each["tool_call_id"]))


def _exchange(item: Any) -> list[Any]:
    """Return the two messages of an item that holds a question and its answer, and otherwise the item alone."""
    if isinstance(item, dict) and "human" in item and "assistant" in item:
        item = [item["human"], item["assistant"]]
    if isinstance(item, list) and len(item) == 2:
        return [{"role": "user", "content": item[0]}, {"role": "assistant", "content": item[1]}]
    return [item]


def _message(item: Any, name: str, findings: list[Finding]) -> Message:
    """Check one message, and return its standard form."""
    message = {key: value for key, value in _as_object(item, name).items() if value is not None}
    if "role" not in message and "from" in message:
        if fold(sender := message.pop("from")) not in _ROLE_NAMES:
            raise BadConversation(f"{name} is from {sender!r:.40}, not from human, gpt, system or a tool")
        message = {"role": sender, **message}
    if not isinstance(role := message.get("role"), str):
        raise BadConversation(f'{name} has no "role"')
    message["role"] = role = _ROLE_NAMES.get(fold(role), role)
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    calls = _as_list(message.pop("tool_calls", None), f'"tool_calls" of {name}')
    if call := message.pop("function_call", None):
        calls.append(call)
    findings += [Finding("media", key) for key in (*_MEDIA, "images", "audios", "videos") if message.get(key)]
    if not message.get("content") and message.get("refusal"):  # OpenAI keeps the text of a refusal apart
        message["content"] = message.pop("refusal")
    if "content" not in message and not (calls or message.get("function_calls")):
        raise BadConversation(f"{name} has a null or no content, and no tool calls")
    content = message.setdefault("content", "")
    if role == "call":
        if isinstance(content, str) and (thought := _THOUGHT.match(content)):
            message["reasoning_content"], content = thought[1].strip("\n"), thought[2]
        content, message["content"] = _decode(content, f"the call in {name}"), ""
        calls += content if isinstance(content, list) and content else [content]
    elif isinstance(content, list) and (role != "tool" or (content and all(map(_is_part, content)))):
        calls += _join_parts(message, name, findings)
    elif not isinstance(content, str) and role != "tool":
        raise BadConversation(f"the content of {name} is {content!r:.40}, not text")
    if calls:
        message["tool_calls"] = [_call(call, f"a tool call of {name}") for call in calls]
    if reasoning := [message[key] for key in REASONING_KEYS if key in message]:  # as transformers 5 names it
        first = next(filter(None, reasoning), reasoning[0])
        message = message | {"thinking": message.get("thinking") or first, "reasoning_content": first}
    _read_switches(message, name, findings)
    return message


def _is_part(item: Any) -> bool:
    """Tell a content's part from an item of a tool's result that merely has such a type."""
    if not isinstance(item, dict) or item.get("type") not in (*_PART_TYPES, *_MEDIA):
        return False
    keys = {key for key, value in item.items() if value is not None} - _PART_NOTES  # Parquet fills in nulls
    has_usual_keys = keys <= {"type", "text", "value", "content", "url", "path", "source", item["type"]}
    return has_usual_keys and (item["type"] in _MEDIA or len(keys) == 2)


def _join_parts(message: Message, name: str, findings: list[Finding]) -> list[Any]:
    """Replace a content's parts by its text and reasoning, and return the tool calls among them."""
    parts, message["content"], calls = message["content"], "", []
    for part in (_as_object(part, f"a part of {name}") for part in parts):
        if (key := _PART_TYPES.get(kind := str(part.get("type", "text")))) is None:
            raise BadConversation(f"{name} has a part of the type {kind!r:.40}, which is not text")
        value = next((part[each] for each in (kind, "text", "value", "content") if part.get(each) is not None), part)
        if key == "tool_calls":
            is_flat = kind == "tool_use" and value is part
            calls.append({each: part[each] for each in ("id", "name", "input") if each in part} if is_flat else value)
        elif isinstance(value, str) and isinstance(before := message.get(key, ""), str):
            message[key] = before + value
        else:
            raise BadConversation(f"a part of {name} is {part!r:.60}, which has no text")
        findings += [Finding("ignored", each) for each in _SWITCHES if part.get(each) is not None]
    return calls


def _call(item: Any, name: str) -> dict[str, Any]:
    call = _as_object(item, name)
    if call.get("function") is None:
        function = {key: value for key, value in call.items() if key not in ("id", "type", "function")}
        call = {"id": call["id"]} if "id" in call else {}
    else:
        function = dict(_as_object(call["function"], name))
        if call.get("arguments") is not None and not any(function.get(key) for key in _ARGUMENT_KEYS):
            function["arguments"] = call["arguments"]
    if not isinstance(function.get("name"), str):
        raise BadConversation(f'{name} has no "name"')
    key = next((key for key in _ARGUMENT_KEYS if function.get(key) is not None), "arguments")
    given = function.get(key) if key == "arguments" else function.pop(key)
    function["arguments"] = _as_object({} if given in (None, "") else given, f'"{key}" in {name}')
    if given and isinstance(given, str):
        function["arguments"] = arguments = ParsedArguments(function["arguments"])
        arguments.text = given
    return call | {"type": call.get("type") or "function", "function": function}


def _read_switches(message: Message, name: str, findings: list[Finding]) -> None:
    """Give an answer the weight 0 if one of its keys turns scoring off. Note the keys that we cannot obey."""
    finer = [key for key in _FINER_SWITCHES if message.get(key) not in EMPTY]
    findings += [Finding("ignored", key) for key in finer if is_on(message[key]) is None]
    for key in [key for key in _SWITCHES if key in message] + [key for key in finer if is_on(message[key]) is not None]:
        weight = is_on(message[key])
        if message["role"] not in ("assistant", "call"):
            findings += [Finding("ignored", key)] if weight and key != "weight" else []
        elif weight is None:
            raise BadConversation(f'"{key}" of {name} is {message[key]!r:.40}, which is neither on (1) nor off (0)')
        elif not weight or key == "weight":
            message["weight"] = weight


def is_on(value: Any) -> int | None:
    """Return 1 or 0 for a value that means true or false, also as the text of a cell, and None for any other."""
    return _SWITCH_VALUES.get(fold(value))
