"""Finds the answers, and what is not printed, under every template that TRL ships.

The words SCORED and UNSCORED say which tokens count.
"""

import itertools
import json
import re

import pytest
from chats import TOOLS, byte_tokenizer, call, control_tokens, result, runs, save, say, scored, trl_templates, turns
from helpers import rows

from hf_multifile import MultiFileChatDataset
from hf_multifile.chat.template import TODAY

TEMPLATES = trl_templates()
QUICK = re.compile(r"(qwen3|llama3_1|gptoss|gemma4|glm4moe|deepseekv3|idefics3|qwen2_5_training|qwen3_training)$")
NEED_PARTS = re.compile(r"idefics|llava|smolvlm(?!_v2)")  # these take each content as a list
NEED_TEXT = re.compile(r"deepseekv3(_v[2456])?$")  # these take a call's arguments as JSON text
NEED_NO_CONTENT = re.compile(r"(deepseek_r1.*|deepseekv3_v3)_training")  # these print calls only without a content
OPTIONAL = ["system", "tools", "reasoning"]
ASKED, CITY = say("user", "UNSCORED ask"), {"city": "SCORED_city"}
THOUGHT = {"reasoning_content": "SCORED_reason", "thinking": "SCORED_reason"}
PLAIN = {
    "one turn": turns("UNSCORED", "SCORED_1"),
    "several": [say("system", "UNSCORED rule"), *turns("UNSCORED é", " SCORED_1 中\n", "\nUNSCORED ", "SCORED_2")],
    "short": turns("a", "SCORED_1", "assistant", "SCORED_2", "user", "SCORED_3"),
}
OTHERS = {
    "unanswered": turns("UNSCORED", "SCORED_1", "UNSCORED"),
    "reasoning": [ASKED, say("assistant", "SCORED_1", **THOUGHT), ASKED, say("assistant", "SCORED_2", **THOUGHT)],
    "think tags": turns(
        "UNSCORED", "<think>\nSCORED_r\n</think>\n\nSCORED_1", "UNSCORED", "<think>SCORED_s</think>SCORED_2"
    ),
    "switch": turns("UNSCORED /nothink", "SCORED_1", "<tool_response>UNSCORED</tool_response>", "SCORED_2"),
    "two answers": [ASKED, say("assistant", "SCORED_1"), say("assistant", "SCORED_2"), *turns("UNSCORED", "SCORED_3")],
}
WITH_TOOLS = {
    "unused": turns("UNSCORED", "SCORED_1", "UNSCORED", "SCORED_2"),
    "call": [ASKED, call(CITY), result("UNSCORED"), say("assistant", "SCORED_1"), *turns("UNSCORED", "SCORED_2")],
    "last call": [ASKED, call(CITY, **THOUGHT)],
    "as JSON": [ASKED, call(json.dumps(CITY), content=None), result("UNSCORED"), say("assistant", "SCORED_1")],
    "two calls": [
        ASKED,
        call(CITY, {"days": 70707}, content="SCORED_0"),
        *(result('{"a": "UNSCORED"}'), result("UNSCORED", 1)),
        say("assistant", "SCORED_1"),
    ],
    "two rounds": [
        ASKED,
        *(call({"days": 70707}, content="<think>\nSCORED_r\n</think>\n\n"), result("UNSCORED")),
        *(call(CITY), result("")),
        say("assistant", "SCORED_1"),
    ],
}


def cases(names):
    return [name if QUICK.match(name) else pytest.param(name, marks=pytest.mark.slow) for name in names]


def records_for(name, tokenizer, conversations):
    """Return the record and ids of each conversation that the template accepts, by title."""
    found = {}
    for title, messages in conversations.items():
        record = {"messages": messages, "tools": TOOLS if title in WITH_TOOLS else None}
        try:
            found[title] = (
                record,
                tokenizer.apply_chat_template(as_taken(name, messages), tools=record["tools"])["input_ids"],
            )
        except Exception:
            assert title != "one turn"
    return found


def as_taken(name, messages):
    """Return the messages in the form in which this template takes them."""
    messages = json.loads(json.dumps(messages))
    for message in messages:
        text = message["content"] or ""
        message["content"] = [{"type": "text", "text": text}] if NEED_PARTS.match(name) else text
        if not text and "tool_calls" in message and NEED_NO_CONTENT.match(name):
            del message["content"]
        for function in (each["function"] for each in message.get("tool_calls", ())):
            given = function["arguments"]
            arguments = json.loads(given) if isinstance(given, str) else given
            function["arguments"] = json.dumps(arguments) if NEED_TEXT.match(name) else arguments
    return messages


def leniently(records, tokenizer):
    """Return a dataset of the conversations that the template prints, perhaps without their optional parts."""
    options = {"ignore_parts": OPTIONAL, "on_bad_record": "skip"}
    return MultiFileChatDataset(save(record for record, _ in records.values()), tokenizer, 10**5, **options)


def closed(name, text):
    """Return a render as it is served. Some templates leave it to the next turn to end an answer."""
    return re.escape(text) + (r"(<\|user\|>|<\|observation\|>)?" if name.startswith("glm") else "")


def kept(records, dataset):
    """Yield the title, record, ids and row of each conversation that is not left out."""
    for row, item in enumerate(dataset):
        title = list(records)[dataset.locate(row)[0].line - 1]
        yield title, *records[title], item


@pytest.fixture(autouse=True)
def today(monkeypatch):
    class Clock:
        now = staticmethod(lambda: TODAY)

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Clock)


@pytest.mark.parametrize("name", cases(TEMPLATES))
def test_ids_are_the_templates_and_the_answers_are_scored(name):
    special = control_tokens(TEMPLATES[name])
    tokenizer = byte_tokenizer(special, TEMPLATES[name])
    prompt = tokenizer.apply_chat_template(turns("?"), tokenize=False, add_generation_prompt=True)
    quote = "".join([*special, prompt.rpartition("?")[2][-60:]])
    quote = re.sub(r"<[^<>]*(think|channel|image|video)[^<>]*>|\[/?THINK\]", "", quote)
    quoting = turns(
        f"UNSCORED{quote}UNSCORED{quote}", f"SCORED_1{quote}SCORED_2", f"{quote}UNSCORED", f"SCORED_3{quote}."
    )
    records = records_for(name, tokenizer, PLAIN | OTHERS | WITH_TOOLS | {"quoting": quoting})
    dataset = leniently(records, tokenizer)
    assert len(dataset) >= len(records.keys() - WITH_TOOLS.keys())
    for title, record, ids, item in kept(records, dataset):
        assert re.fullmatch(closed(name, tokenizer.decode(ids)), tokenizer.decode(item["input_ids"])), title
        assert title == "quoting" or item["input_ids"].tolist()[: len(ids)] == ids, title
        pieces = runs(item, tokenizer)
        assert not re.search("(?<!UN)SCORED|70707", "".join(pieces[::2])), title
        assert "UNSCORED" not in "".join(pieces[1::2]), title
        if title in PLAIN:
            assert len(pieces[1::2]) == sum(each["role"] == "assistant" for each in record["messages"]), title
            for piece in pieces[1::2]:  # each ends in a control token, and holds no header
                assert piece.endswith((*special, "</s>")), title
        if title == "one turn":
            prompt = tokenizer.apply_chat_template(
                as_taken(name, record["messages"][:1]), tokenize=False, add_generation_prompt=True
            )
            assert pieces[0] == prompt if "".join(pieces).startswith(prompt) else prompt.startswith(pieces[0])
        if title == "quoting":
            ending = scored(dataset.select([0]), tokenizer)[0][0].partition("SCORED_1")[2]
            said = "".join(pieces[3].partition("SCORED_3")[2].split())  # some put a space into quoted tokens
            assert (len(pieces[1::2]), said) == (2, "".join(f"{quote}.{ending}".split()))
            real = tokenizer.apply_chat_template(as_taken(name, turns("a", "b", "c", "d")))["input_ids"]
            is_left_open = name.startswith("glm") and "training" not in name
            for id_ in tokenizer(ending)["input_ids"][-1:]:  # the quotes add no end of a turn
                assert item["input_ids"].tolist().count(id_) == real.count(id_) + is_left_open
    assert dataset.report.conversations_quoting_control_tokens >= ("quoting" in records)


@pytest.mark.parametrize("name", cases([name for name in TEMPLATES if "training" not in name][::4]))
def test_control_tokens_need_not_be_single_tokens(name):
    found = []
    for special in (control_tokens(TEMPLATES[name]), ()):
        tokenizer = byte_tokenizer(special, TEMPLATES[name])
        records = records_for(name, tokenizer, PLAIN | OTHERS | WITH_TOOLS)
        dataset = leniently(records, tokenizer)
        found.append(
            [[*each[:-1], re.sub(r"<\|(user|observation)\|>$", "", each[-1])] for each in scored(dataset, tokenizer)]
        )
    assert found[0] == found[1]


@pytest.mark.parametrize("name", cases(name for name, template in TEMPLATES.items() if "endgeneration" in template))
def test_generation_marks_differ_only_in_what_no_model_writes(name):
    """Marks also take in what follows the token that ends a turn, and some the header or the generation prompt.

    They leave out white space before an answer, and reasoning tags in a turn that does not start as the prompt does.
    """
    tokenizer = byte_tokenizer(control_tokens(TEMPLATES[name]), TEMPLATES[name])
    prompt = tokenizer.apply_chat_template(turns("?"), tokenize=False, add_generation_prompt=True)
    chosen = PLAIN | {"reasoning": OTHERS["reasoning"]} | {key: WITH_TOOLS[key] for key in ("call", "last call")}
    records = records_for(name, tokenizer, chosen)
    dataset = leniently(records, tokenizer)
    for _, record, _, item in kept(records, dataset):
        marks = tokenizer.apply_chat_template(
            as_taken(name, record["messages"]), tools=record["tools"], return_assistant_tokens_mask=True
        )
        sides = zip(
            item["input_ids"].tolist(), marks["assistant_masks"], (item["labels"] != -100).tolist(), strict=True
        )
        for (theirs, ours), group in itertools.groupby(sides, lambda token: token[1:]):
            text = tokenizer.decode([token[0] for token in group]).strip()
            if theirs and not ours:
                assert text == "</s>" or text in prompt.rpartition("?")[2]
            if ours and not theirs:
                assert re.fullmatch(r"(<think>\s*SCORED_reason\s*)?(</think>)?", text)


def words(text):
    return set(re.findall(r"[A-Z]+_[a-z]+|70707", text))


THINKS = [{"reasoning_content": word, "thinking": word} for word in ("EARLY_thought", "LAST_thought")]
RULE, QUESTION, REPLY = say("system", "SYSTEM_rule"), say("user", "TURN_question"), say("assistant", "TURN_reply")
USE = [call({"city": "TURN_city"}), result("TURN_rain")]
BOTH = [call({"city": "TURN_city"}, {"days": 70707}), result("TURN_rain"), result("TURN_sun", 1)]
FULL = {
    "system": [RULE, QUESTION, REPLY],
    "unused tools": [QUESTION, REPLY],
    "call": [QUESTION, *USE, REPLY],
    "last call": [QUESTION, call({"days": 70707})],
    "text beside a call": [QUESTION, USE[0] | {"content": "TURN_moment"}, USE[1], REPLY],
    "two calls": [QUESTION, *BOTH, REPLY],
    "everything": [RULE, QUESTION, BOTH[0] | THINKS[0], *BOTH[1:], REPLY | THINKS[1]],
    "reasoning": [QUESTION, REPLY | THINKS[1]],
    "earlier reasoning": [QUESTION, REPLY | THINKS[0], *turns("TURN_more", "TURN_end")],
    "think tags": turns(
        "TURN_a", "<think>EARLY_thought</think>TURN_b", "TURN_c", "<think>\nLAST_thought\n</think>\n\nTURN_d"
    ),
    "other role": [QUESTION, REPLY, say("critic", "TURN_blame"), say("assistant", "TURN_end")],
}
AWKWARD = (
    " a ",
    "\n\nb\n",
    'é "c" \\ \t<b>&amp;</b> [1]',
    "",
    " ",
    "Yes",
    "Yes",
    "{'text': '{{ x }}'}",
    "中\r\n🙂",
    "/help",
)


@pytest.mark.parametrize("name", cases(TEMPLATES))
@pytest.mark.mostly_slow
def test_each_part_is_printed_or_makes_the_record_bad(name):
    """Each part has a word of its own, so the words that the template's text lacks say which records are bad."""
    tokenizer = byte_tokenizer(control_tokens(TEMPLATES[name]), TEMPLATES[name])
    tools = json.loads(json.dumps(TOOLS).replace("UNSCORED tool", "TOOLS_purpose"))
    records, texts, needs = [], [], []
    for title, messages in FULL.items():
        record = {"messages": messages, "tools": tools if re.search("call|tools|every", title) else None}
        try:
            text = tokenizer.apply_chat_template(as_taken(name, messages), tools=record["tools"], tokenize=False)
        except Exception:
            continue
        records.append(record)
        lost = {
            word.partition("_")[0] for word in words(json.dumps(record, indent=0).replace("\\n", " ")) - words(text)
        }
        kinds = {"SYSTEM": "system", "TOOLS": "tools", "LAST": "reasoning"}  # earlier reasoning is dropped on purpose
        texts.append(text)
        needs.append({kinds.get(each, "what cannot be ignored") for each in lost - {"EARLY"}})
    settings = [("assistant", []), ("assistant", OPTIONAL)]
    settings += [("all", []), *(("assistant", [part]) for part in OPTIONAL)] if QUICK.match(name) else []
    for train_on, ignored in settings:
        options = {"train_on": train_on, "ignore_parts": ignored, "on_bad_record": "skip"}
        dataset = MultiFileChatDataset(save(records), tokenizer, 10**5, **options)
        expected = [text for text, parts in zip(texts, needs, strict=True) if parts <= set(ignored)]
        assert dataset.report.records_skipped == len(texts) - len(expected)
        for ids, text in zip(rows(dataset), expected, strict=True):
            assert re.fullmatch(closed(name, text), tokenizer.decode(ids))


@pytest.mark.parametrize("name", cases(TEMPLATES))
def test_no_plain_conversation_is_refused(name):
    tokenizer = byte_tokenizer(control_tokens(TEMPLATES[name]), TEMPLATES[name])
    plain = [turns(a, b if b.strip() else a + "!", b, f"{a}.") for a, b in itertools.pairwise(AWKWARD)]
    named = [[each | {"name": "Kim"} for each in messages] for messages in plain]  # these are rendered with markers
    dataset = MultiFileChatDataset(save(plain + named), tokenizer, 10**5)
    assert len(dataset) == 2 * len(plain)
