"""Each layout gives the row of the same conversation written as plain messages, or is a bad record with its cause."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import (
    CHATML,
    TOOLS,
    WITH_CALLS,
    byte_tokenizer,
    call,
    control_tokens,
    result,
    runs,
    save,
    say,
    scored,
    trl_templates,
    turns,
)
from helpers import rows, write

from hf_multifile import BadRecordError, MultiFileChatDataset
from hf_multifile.data.rows import table_of

TEMPLATES = trl_templates()
BONN, HUGE = {"city": "Bönn"}, 123456789012345678901234567890
ASK, REPLY, RULE, RAIN = say("user", "Rain?"), say("assistant", "Yes."), say("system", "Be brief."), say("tool", "rain")
BARE, EARLIER = {"name": "weather", "arguments": BONN}, turns("Sun?", "No.")


def calling(*arguments, content=""):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": each}} for each in arguments]
    return say("assistant", content, tool_calls=calls)


def text(value, key="text", kind="text"):
    return {"type": kind, key: value}


def using(*messages, **keys):
    return {"messages": [ASK, *messages, REPLY], "tools": TOOLS, **keys}


def chat(records, template="qwen3", **options):
    template = TEMPLATES.get(template, template)
    tokenizer = byte_tokenizer(control_tokens(template), template)
    return MultiFileChatDataset(
        records if isinstance(records, str) else save(records), tokenizer, 10**5, **options
    ), tokenizer


USE, FUNCTIONS = using(calling(BONN), RAIN), [tool["function"] for tool in TOOLS]
SHARED = [("human", "Rain?"), ("function_call", json.dumps(BARE)), ("observation", "rain"), ("gpt", "Yes.")]
CACHED = {"cache_control": {"type": "ephemeral"}}
SAME = {  # a record, and the same conversation as plain messages
    "arguments as text": (using(calling('{"city":"B\\u00f6nn"}'), RAIN), USE),
    "no arguments": (using(calling(""), RAIN), using(calling({}), RAIN)),
    "a long integer": (using(calling(f'{{"id":{HUGE}}}'), RAIN), using(calling({"id": HUGE}), RAIN)),
    "null content": (using(calling(BONN, content=None), RAIN), USE),
    "a bare call": (using(say("assistant", "", tool_calls=[{"name": "weather", "parameters": BONN}]), RAIN), USE),
    "no calls": ([ASK, REPLY | {"tool_calls": [], "refusal": None}], [ASK, REPLY]),
    "parts": ([say("user", [text("Rain"), text("?")]), say("assistant", [text("Yes.", "value")])], [ASK, REPLY]),
    "reasoning part": (
        [ASK, say("assistant", [text("Hm.", "value", "reasoning"), text("Yes.")])],
        [ASK, REPLY | {"reasoning_content": "Hm."}],
    ),
    "call part": (
        using(say("assistant", [text(json.dumps(BARE), "value", "tool_call")]), say("tool", [text("rain")])),
        USE,
    ),
    "system": ({"messages": [ASK, REPLY], "system": "Be brief."}, [RULE, ASK, REPLY]),
    "system twice": ({"messages": [RULE, ASK, REPLY], "system": "Be brief."}, [RULE, ASK, REPLY]),
    "system and prompt": ({"prompt": [ASK], "completion": [REPLY], "system": "Be brief."}, [RULE, ASK, REPLY]),
    "history": ({"instruction": "Rain?", "output": "Yes.", "history": [["Sun?", "No."]]}, [*EARLIER, ASK, REPLY]),
    "exchanges": ({"conversations": [{"human": "Rain?", "assistant": "Yes."}]}, [ASK, REPLY]),
    "ShareGPT": ({"conversations": [{"from": a, "value": b} for a, b in SHARED], "tools": json.dumps(FUNCTIONS)}, USE),
    "call roles": (using(say("tool_call", json.dumps(BARE)), say("tool_response", "rain")), USE),
    "legacy functions": (
        using(say("assistant", None, function_call=BARE), say("function", "rain"), tools=None, functions=FUNCTIONS),
        USE,
    ),
    "roles": (
        [say("developer", "Be brief."), say("human", "Rain?"), {"role": "GPT", "value": "Yes."}],
        [RULE, ASK, REPLY],
    ),
    "fine keys": ({"messages": [ASK, REPLY], "id": 7, "label": True, "image": None, "documents": []}, [ASK, REPLY]),
    "Anthropic": (
        {
            "system": [text("Be brief.") | CACHED],
            "tools": [{"name": "weather", "description": "UNSCORED tool", "input_schema": FUNCTIONS[0]["parameters"]}],
            "messages": [
                say("user", [text("Rain?") | CACHED]),
                say("assistant", [{"type": "tool_use", "id": "a", "name": "weather", "input": BONN, **CACHED}]),
                say("user", [{"type": "tool_result", "tool_use_id": "a", "content": [text("rain") | CACHED]}]),
                REPLY,
            ],
        },
        USE | {"messages": [RULE, *USE["messages"]]},
    ),
    "a result and a question": (
        using(calling(BONN), say("user", [{"type": "tool_result", "content": "rain"}, text("Rain?")])),
        using(calling(BONN), RAIN, ASK),
    ),
    "a refusal": ([ASK, say("assistant", None, refusal="Yes.")], [ASK, REPLY]),
    "a refusal part": ([ASK, say("assistant", [text("Yes.", "refusal", "refusal")])], [ASK, REPLY]),
    "thinking before a call": (
        {"messages": [ASK, say("function_call", f"<think>\nHm.\n</think>\n\n{json.dumps(BARE)}")], "tools": TOOLS},
        {"messages": [ASK, calling(BONN) | {"reasoning_content": "Hm."}], "tools": TOOLS},
    ),
    "an empty instruction": ({"instruction": "", "input": "Rain?", "output": "Yes."}, [ASK, REPLY]),
    "an input": ({"instruction": "Say", "input": "Rain?", "output": "Yes."}, [say("user", "Say\n\nRain?"), REPLY]),
    "empty keys": ({"messages": [ASK, REPLY], "images": [], "history": [], "label": None, "system": ""}, [ASK, REPLY]),
}


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1"])
def test_a_layout_gives_the_row_of_plain_messages(template):
    dataset, tokenizer = chat([record for record, _ in SAME.values()], template, ignore_parts="reasoning")
    plain = [each if isinstance(each, dict) else {"messages": each} for _, each in SAME.values()]
    for title, item, record in zip(SAME, dataset, plain, strict=True):
        expected = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"), tokenize=False)
        assert "".join(runs(item, tokenizer)) == expected, title
    labels = rows(dataset, "labels")
    assert labels == rows(chat(plain, template, ignore_parts="reasoning")[0], "labels")


def test_results_come_in_the_order_of_their_calls():
    asking, first, second = call(BONN, {"city": "Rom"}), result("rain"), result("sun", 1)
    dataset, tokenizer = chat([using(asking, second, first), using(asking, first, second)])
    expected = tokenizer.apply_chat_template([ASK, asking, first, second, REPLY], tools=TOOLS)["input_ids"]
    assert rows(dataset) == [expected] * 2


def test_calls_in_several_turns_are_one_turn():
    call = say("tool_call", json.dumps(BARE))
    several = using(say("assistant", "Wait."), call, call, RAIN, RAIN)
    listed = using(say("assistant", "Wait."), say("function_call", json.dumps([BARE, BARE])), RAIN, RAIN)
    first, second, plain = rows(
        chat([several, listed, using(calling(BONN, BONN, content="Wait."), RAIN, RAIN)])[0], "labels"
    )
    assert first == second == plain


@pytest.mark.parametrize(
    "template",
    ["deepseekv3", CHATML.replace("m.content", "m.content }}{{ m.tool_calls[0].function.arguments if m.tool_calls")],
)
def test_arguments_are_text_for_a_template_that_fails_on_an_object(template):
    dataset, _ = chat(
        [using(calling('{"city":"Bonn"}'), RAIN), using(calling(BONN), RAIN)], template, ignore_parts="tools"
    )
    assert '{"city":"Bonn"}' in dataset.show(0) and '{"city": "Bönn"}' in dataset.show(1)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1"])
def test_a_result_that_is_an_object_is_printed_as_json(template):
    assert '{"mm": 3, "wet": true}' in chat([using(calling(BONN), say("tool", {"mm": 3, "wet": True}))], template)[
        0
    ].show(0)


def test_a_template_keeps_a_role_that_it_knows_and_gets_parts_if_it_needs_them():
    knowing = "{{ 'DEV' if messages[0].role == 'developer' }}" + CHATML
    assert chat([[say("developer", "a"), ASK, REPLY]], knowing)[0].show(0).startswith("DEV<|im_start|>developer")
    assert chat([[say("developer", "a"), ASK, REPLY]], CHATML)[0].show(0).startswith("<|im_start|>system")
    assert scored(*chat([[ASK, REPLY]], "idefics3")) == [[" Yes.<end_of_utterance>"]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv"])
def test_system_and_history_go_with_named_columns(name):
    record = {"query": "Rain?", "response": "Yes.", "system": "Be brief.", "history": [["Sun?", "No."]], "id": "7"}
    save([record], "a.jsonl")
    pq.write_table(pa.Table.from_pylist([record]), "a.parquet")
    write("a.csv", 'query,response,system,history,id\nRain?,Yes.,Be brief.,"[[""Sun?"", ""No.""]]",7\n')
    dataset, tokenizer = chat(name, columns=("query", "response"))
    assert rows(dataset) == [tokenizer.apply_chat_template([RULE, *EARLIER, ASK, REPLY])["input_ids"]]
    assert table_of(dataset).unused_keys() == ["id"]


def test_each_switch_turns_scoring_off_or_on():
    off = [
        {"loss": False},
        {"train": False},
        {"loss_mask": 0},
        {"loss_weight": 0.0},
        {"weight": "0"},
        {"loss_scale": 0},
        {"training": False},
        {"weight": 1, "loss": "false"},
    ]
    on = [{"loss": True}, {"loss_weight": 1.0}, {"weight": "1"}, {"train": None}, {"loss_scale": 1}]
    dataset, tokenizer = chat([[ASK | {"loss_weight": 0}, EARLIER[1] | each, ASK, REPLY] for each in off + on], CHATML)
    assert list(map(len, scored(dataset, tokenizer))) == [1] * len(off) + [2] * len(on)


def test_a_records_own_variables_count_over_the_datasets():
    records = [
        {"messages": [ASK, REPLY], "chat_template_kwargs": each}
        for each in (None, {"enable_thinking": True}, '{"x": 1}')
    ]
    found = scored(*chat(records, template_kwargs={"enable_thinking": False}))
    assert found == [["Yes.<|im_end|>"], ["<think>\n\n</think>\n\nYes.<|im_end|>"], ["Yes.<|im_end|>"]]
    dataset, _ = chat(records, "{{ x }}{{ y }}" + CHATML, template_kwargs={"x": 0, "y": 2})
    assert [dataset.show(row)[:2] for row in range(3)] == ["02", "02", "12"]


@pytest.mark.parametrize(
    "record, cause",
    [
        ([say("user", [text("a"), {"type": "image_url"}]), REPLY], "message 1 has a part of the type 'image_url'"),
        (using(calling(BONN), say("tool", [{"type": "image"}])), "message 3 has a part of the type 'image'"),
        ([say("user", [text(5)]), REPLY], "which has no text"),
        ([ASK, REPLY | {"weight": 0.5}], '"weight" of message 2 is 0.5, which is neither on'),
        ([ASK, REPLY | {"loss": "maybe"}], "neither on"),
        (using(say("assistant", "", tool_calls=BARE)), '"tool_calls" of message 2 is .* not a list'),
        (using(say("assistant", "", tool_calls=[None])), "a tool call of message 2 is None, not an object"),
        (using(say("assistant", "", tool_calls=[{"function": {}}])), 'has no "name"'),
        (using(calling('{"a":' * 300 + "1" + "}" * 300)), "nested too deeply"),
        (using(calling('{"a":' * 3000 + "1" + "}" * 3000)), "not JSON"),
        (using(calling('{"a": "\\ud800"}')), '"arguments" in a tool call of message 2 is text, but not JSON'),
        (using(calling("[1]")), "not an object"),
        (using(say("tool_call", "weather()")), "the call in message 2 is text, but not JSON"),
        (using(say("tool_call", "")), "the call in message 2"),
        (using(tools=[5]), "a tool is 5"),
        ({"instruction": "a", "output": "b", "history": [["c"]]}, 'message 1 of "history" is'),
        (using(chat_template_kwargs=[1]), "not an object"),
        (using(chat_template_kwargs={"tokenize": True}), '"tokenize", which a record cannot set'),
        (using(chat_template_kwargs={"fail": True}), r"the template rejects it \(no\)"),
        ({"query": "a", "response": "b"}, r"among \['query', 'response'\].* Name the right columns"),
    ],
)
def test_a_record_that_cannot_be_read_is_bad_and_may_be_skipped(record, cause):
    template = "{{ raise_exception('no') if fail }}{{ tools | tojson }}" + WITH_CALLS
    with pytest.raises(BadRecordError, match=f"chat.jsonl, line 2: .*{cause}"):
        len(chat([USE, record], template)[0])
    assert len(chat("chat.jsonl", template, on_bad_record="skip")[0]) == 1


@pytest.mark.parametrize(
    "keys, words",
    [
        ({"label": False}, ["label"]),
        ({"chosen": REPLY, "rejected": REPLY}, ["chosen", "rejected"]),
        ({"images": ["a.png"], "Audios": ["a.wav"], "video": "a.mp4"}, ["audios", "images", "video"]),
        ({"messages": [ASK, REPLY | {"images": ["a.png"]}]}, ["images"]),
        ({"history": [["a", "b"]]}, ["history"]),
        ({"messages": [RULE, ASK, REPLY], "system": "Another."}, ["system"]),
        ({"messages": [ASK | {"train": True}, REPLY | {"loss_scale": 2}]}, ["train", "loss_scale"]),
        ({"messages": None, "prompt": "a", "completion": "b", "tools": TOOLS}, ["tools"]),
    ],
)
def test_a_key_that_changes_the_meaning_makes_the_record_bad(keys, words):
    record = {"messages": [ASK, REPLY]}
    assert_bad_unless_ignored([record | {"id": 1}, record | keys], CHATML, words, f'it has the key "{words[0]}"')


def assert_bad_unless_ignored(records, template, parts, cause):
    """The second record must be bad, and the error must say just what to pass."""
    with pytest.raises(BadRecordError, match=f"chat.jsonl, line 2: {cause}") as error:
        len(chat(records, template)[0])
    assert f"ignore_parts={json.dumps(parts)}" in str(error.value)
    assert len(chat("chat.jsonl", template, ignore_parts=parts)[0]) == 2
    assert len(chat("chat.jsonl", template, ignore_parts=parts[1:], on_bad_record="skip")[0]) == 1


def test_a_filter_uses_its_key_and_in_a_table_only_values_count():
    records = [{"messages": [ASK, REPLY], "label": label, "image": None, "id": 1} for label in (False, True, True)]
    records[2]["image"] = {"bytes": b"\xff"}
    pq.write_table(pa.Table.from_pylist(records), "a.parquet")
    with pytest.raises(BadRecordError, match='line 1: it has the key "label".*filters="label==true"'):
        len(chat("a.parquet", CHATML)[0])
    with pytest.raises(BadRecordError, match='line 3: it has the key "image"'):
        len(chat("a.parquet", CHATML, filters="label==true")[0])
    dataset, _ = chat("a.parquet", CHATML, filters="label==true", ignore_parts="Image")
    assert len(dataset) == 2 and table_of(dataset).unused_keys() == ["id", "image"]


@pytest.mark.parametrize("messages", [[ASK], [ASK, REPLY | {"weight": 0}]])
def test_a_conversation_with_nothing_to_score_is_bad(messages):
    with pytest.raises(BadRecordError, match="line 2: it has nothing to score"):
        len(chat([[ASK, REPLY], messages])[0])
    assert chat("chat.jsonl", on_bad_record="skip")[0].report.skipped == {"bad records": 1}


THINKING, TAGGED = REPLY | {"reasoning_content": "Look."}, say("assistant", "<think>Look <b>it</b> up.</think>Two.")


@pytest.mark.parametrize(
    "template, record, part",
    [
        *((name, [ASK, calling(BONN)], "a tool call") for name in ("smollm2", "gemma", "phi3_5")),
        ("deepseek_r1_distill", [ASK, calling({"days": 2}, content="Wait.")], "a tool call"),
        ("gptoss", [ASK, calling(BONN, {"days": 2})], "a tool call"),
        ("qwen3", [ASK, REPLY, say("critic", "No."), REPLY], 'a turn of the role "critic"'),
        ("qwen3", [ASK, say("assistant", "Well. <think>Hm.</think>Two.")], "an answer's text"),
        ("qwen3", [ASK, say("assistant", "", function_calls="weather()")], "a tool call"),
        ("qwen3", [ASK, say("assistant", "<think>a</think>One.<think>b</think>Two.")], "an answer's text"),
        ("phi3_5", [ASK, REPLY, say("tool", 42), REPLY], "a tool result"),
        (CHATML.replace("m.content", "m.content[:40]"), turns("a", "long " * 9), "an answer's text"),
        (CHATML.replace("m.content", "m.content[:40]"), turns("long " * 9, "a"), "a turn of the user"),
    ],
)
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_conversation_with_an_unprinted_turn_is_bad(template, record, part, train_on):
    save([[ASK, REPLY], record, record])
    options = {"train_on": train_on, "ignore_parts": ["system", "tools", "reasoning"]}
    with pytest.raises(BadRecordError, match=f"chat.jsonl, line 2: the template does not print {part}") as error:
        len(chat("chat.jsonl", template, **options)[0])
    assert "chat_template=" in str(error.value) and "ignore_parts" not in str(error.value)
    report = chat("chat.jsonl", template, on_bad_record="skip", **options)[0].report
    assert (report.rows, report.skipped, report.files_tokenized) == (1, {"bad records": 2}, 0)


@pytest.mark.parametrize(
    "template, record, part",
    [
        ("deepseek_r1_distill", [ASK, TAGGED], "reasoning"),
        ("deepseek_r1_distill", [RULE, RULE | {"content": "b"}, ASK, REPLY], "system"),
        ("smollm2", [ASK, THINKING, ASK, THINKING], "reasoning"),
        ("smollm2", using(), "tools"),
    ],
)
def test_an_unprinted_system_message_tools_or_reasoning_make_the_record_bad(template, record, part):
    assert_bad_unless_ignored([[ASK, REPLY], record], template, [part], f"the template does not print .*{part}")


@pytest.mark.parametrize("answer", [THINKING, TAGGED])
def test_a_template_may_drop_the_reasoning_of_earlier_turns(answer, caplog):
    assert chat([[ASK, answer, ASK, answer]])[0].show(0).count("Look") == 1 and not caplog.text


def test_bad_conversations_are_skipped_in_any_piece_and_file(tiny_pieces):
    files = [
        save([turns(f"{name}{at}", "a") + [calling(BONN)] * (at % 7 == 3) for at in range(size)], f"{name}.jsonl")
        for name, size in (("a", 2), ("b", 4), ("c", 4), ("d", 60))
    ]
    tokenizer = byte_tokenizer()
    for chosen in files, files[2:]:  # the second finds only some of a piece's parts
        dataset = MultiFileChatDataset(chosen, tokenizer, 999, on_bad_record="skip")
        lines = [(name, at + 1) for name in chosen for at in range(Path(name).read_text().count("\n"))]
        assert [dataset.locate(row)[0] for row in range(len(dataset))] == [each for each in lines if each[1] % 7 != 4]
    assert dataset.report.records_skipped == 10


def test_a_truncation_that_cuts_off_every_answer_is_named(caplog):
    save([turns("long " * 20, "a"), turns("a", "b")])
    with pytest.raises(ValueError, match="left: all 2 lose every answer by truncation to max_length=5"):
        len(MultiFileChatDataset("chat.jsonl", byte_tokenizer(), 5, too_long="truncate"))
    dataset = MultiFileChatDataset("chat.jsonl", byte_tokenizer(), 50, too_long="truncate")
    assert "in 1 conversation(s) truncated before any answer" in dataset.report.dropped
    assert "1 of 2 conversations lose every answer by truncation to max_length=50" in caplog.text


@pytest.mark.parametrize(
    "template, record",
    [
        ("qwen3", using(calling(BONN), RAIN, tools=FUNCTIONS)),
        ("llama3_1", using(calling(BONN), say("tool", [{"type": "text", "text": "Cats", "url": "c"}]))),
        ("llama3_1", using(calling(BONN), say("tool", [{"type": "video", "title": "Cats"}]))),
        ("glm4moe", using(calling(BONN), say("tool", [{"output": "one"}, {"output": "two"}]))),
        ("gemma4", using(calling(BONN), say("tool", 5))),
        ("olmo3_instruct", {"messages": [ASK, say("assistant", None, function_calls="weather()"), ASK, REPLY]}),
    ],
)
def test_what_a_template_prints_rightly_reaches_it_as_it_is(template, record):
    dataset, tokenizer = chat([record], template)
    ids = tokenizer.apply_chat_template(record["messages"], tools=record.get("tools"))["input_ids"]
    assert rows(dataset) == [ids + tokenizer("<|user|>" * (template == "glm4moe"))["input_ids"]]


def test_reasoning_and_arguments_are_found_beside_an_empty_key():
    call = {"function": {"name": "weather"}, "arguments": BONN}
    dataset, _ = chat([using(say("assistant", "", tool_calls=[call], reasoning_content="", reasoning="Why."), RAIN)])
    assert "Why." in dataset.show(0) and "Bönn" in dataset.show(0)
