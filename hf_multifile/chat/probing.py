"""Keeps what probing has shown of one template: how it takes messages, and which tokens open and end its turns."""

from functools import cached_property, lru_cache, partial
from typing import Any

from hf_multifile.chat.answers import TextEnd, ends_by_markers, ends_by_separators, learn_separators
from hf_multifile.chat.messages import BadConversation, Conversation, Finding, Message
from hf_multifile.chat.quotes import Speller
from hf_multifile.chat.template import ChatTemplate, Renderer, UnknownTurns
from hf_multifile.chat.turns import MessageForm, TurnFormat, learn_message_form, learn_turn_format, tokens_around_turns

_QUERY = {"type": "string", "description": "What to look up."}
_PARAMETERS = {"type": "object", "properties": {"query": _QUERY}, "required": ["query"]}
_PROBE_FUNCTION = {"name": "look_up", "description": "Looks something up.", "parameters": _PARAMETERS}
_PROBE_TOOLS = [{"type": "function", "function": _PROBE_FUNCTION}]


def control_tokens(tokenizer: Any, template: ChatTemplate) -> list[str]:
    added = tokenizer.added_tokens_decoder.values()
    return [token.content for token in added if token.special or template.is_control_token(token.content)]


class ProbedTemplate:
    """Holds a template with one set of variables, and what probing shows of it with tools, or without."""

    def __init__(self, tokenizer: Any, template: ChatTemplate, has_tools: bool) -> None:
        self._tokenizer, self._template = tokenizer, template
        self._special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._renderer = Renderer(tokenizer, template)
        self._apply_to_probe = partial(self.apply, tools=_PROBE_TOOLS if has_tools else None)
        self.form = learn_message_form(self._apply_to_probe, template.text(has_tools))
        self._separators = lru_cache(256)(partial(learn_separators, partial(self._apply_to_probe, self.form)))

    def apply(self, form: MessageForm, messages: list[Message], tools: Any, **changes: Any) -> Any:
        """Call `apply_chat_template` for standard messages, after converting them to this form."""
        return self._template.render(self._tokenizer, form.wrap(form.convert(messages)), tools, **changes)

    def render(self, messages: list[Message], tools: Any) -> str:
        """Return the text of messages that are converted already, or raise BadConversation."""
        try:
            return self._renderer(self.form.wrap(messages), tools)
        except MemoryError:
            raise
        except Exception as error:
            raise BadConversation(f"the template rejects it ({error!s:.300})") from error

    def turn_format(self) -> TurnFormat:
        if isinstance(self._turn_format, str):
            raise UnknownTurns(self._turn_format)
        return self._turn_format

    @property
    def is_open_ended(self) -> bool:
        return not isinstance(self._turn_format, str) and self._turn_format.is_open_ended

    @cached_property
    def stops(self) -> list[str]:
        """Return what ends a last answer, and any special token that ends tool calls. Unknown turns give nothing."""
        if isinstance(found := self._turn_format, str):
            return []
        return list(dict.fromkeys([found.stop, *([found.call_stop] if found.call_stop in self._special else [])]))

    def closing(self, last: Message) -> str:
        """Return the token that would end this message if another followed, or "" if there is no such token."""
        stop = self.stops[-1 if last.get("tool_calls") else 0]
        return stop if stop in self._tokenizer.get_added_vocab() else ""

    @cached_property
    def end_tokens(self) -> list[str]:
        """Return the tokens with which an answer may have been ended already."""
        return [each for each in (*self.stops[:1], self._tokenizer.eos_token) if each in self.turn_tokens]

    @cached_property
    def turn_tokens(self) -> list[str]:
        """Return BOS, EOS and the tokens that open and end turns."""
        if self._tokenizer.split_special_tokens:  # then it takes them all for text
            return []
        controls = control_tokens(self._tokenizer, self._template)
        printed = tokens_around_turns(partial(self._apply_to_probe, self.form), controls)
        return sorted({*printed, *self.stops, self._tokenizer.bos_token, self._tokenizer.eos_token} & set(controls))

    @cached_property
    def speller(self) -> Speller:
        return Speller(self._tokenizer, self.turn_tokens)

    def text_ends(
        self, record: Conversation, text: str, turn_format: TurnFormat | None
    ) -> tuple[list[TextEnd] | None, list[Finding]]:
        """Return where the texts of the messages end in the render `text`, and the parts that it lacks."""
        if record.is_plain:
            separators = self._separators(tuple([each["role"] for each in record.messages]))
            if separators and (ends := ends_by_separators(record.messages, text, separators)):
                return ends, []
        return ends_by_markers(record, text, self.render, turn_format)

    @cached_property
    def _turn_format(self) -> TurnFormat | str:
        """Probe the turns. The cause of a failure is returned and not raised, so that it is cached too."""
        try:
            return learn_turn_format(partial(self._apply_to_probe, self.form), self._special, self._tokenizer.eos_token)
        except UnknownTurns as error:
            return str(error)


def answer_header(tokenizer: Any, template: ChatTemplate) -> tuple[int, ...]:
    """Return the ids that open an answer, or none if the template does not show them."""
    try:
        header = (
            ProbedTemplate(tokenizer, template, has_tools=False).turn_format().header if template.as_written else ""
        )
    except UnknownTurns:
        return ()
    return tuple(tokenizer(header.strip(), add_special_tokens=False)["input_ids"])
