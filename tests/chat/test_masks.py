"""Spells out which tokens are scored, for templates of our own and for real tokenizers."""

import datetime

import pytest
from chats import CHATML, SMOLLM, TOOLS, WITH_CALLS, byte_tokenizer, call, result, runs, save, say, scored, turns
from helpers import BERT, GPT2, T5, XLMR, SlowTokenizer, real_tokenizer, rows, wrapping_tokenizer, write

from hf_multifile import MultiFileChatDataset

TOKENIZER, END = byte_tokenizer(), "<|im_end|>"
ROBERTA = "FacebookAI/roberta-base"
TWO = turns("a", "b", "c", "d")


def chat(*records, tokenizer=TOKENIZER, max_length=999, **options):
    return MultiFileChatDataset(save(records), tokenizer, max_length, **options)


def answers(*records, tokenizer=TOKENIZER, **options):
    return scored(chat(*records, tokenizer=tokenizer, **options), tokenizer)


def each(body, prompt=""):
    return "{% for m in messages %}" + body + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


def test_train_on_and_weights():
    muted = [*TWO[:3], say("assistant", "d", weight=0)]
    assert answers(TWO, muted) == [[f"b{END}", f"d{END}"], [f"b{END}"]]
    assert answers(TWO, muted, [*TWO, say("user", "e")], train_on="last", on_bad_record="skip") == [[f"d{END}"]] * 2
    whole = TOKENIZER.apply_chat_template(muted, tokenize=False).removeprefix("<|im_start|>")
    assert answers(muted, train_on="all") == [[whole]]
    assert answers({"prompt": TWO[:3], "completion": TWO[3:]}) == [[f"d{END}"]]


@pytest.mark.parametrize(
    "template, expected",
    [
        (each("<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"), [f"b{END}", f"d{END}"]),
        (each("{{ m.role }}: {{ m.content }}</s>\n", "assistant:"), [" b</s>", " d</s>"]),
        (each("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>"), ["b<|user|>", "d"]),
        (each("### {{ m.role }}: {{ m.content }}\n\n", "### assistant: "), ["b\n\n", "d\n\n"]),
        (each("{{ '[I] ' + m.content + ' [/I]' if m.role == 'user' else m.content + '</s>' }}"), ["b</s>", "d</s>"]),
        (each("<{{ m.role }}>{{ m.content }}</s>", "<assistant>d"), ["b</s>", "</s>"]),
        (each("<{{ m.role }}>{{ m.content | tojson }}</s>", "<assistant>"), ['"b"</s>', '"d"</s>']),
    ],
)
def test_shapes_of_template(template, expected):
    assert answers(TWO, chat_template=template) == [expected]


@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_an_open_last_turn_gets_the_token_that_ends_the_others(train_on):
    template = each("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>")
    tokenizer = byte_tokenizer(["<|user|>", "<|assistant|>"], template)
    dataset = chat(TWO, TWO[:3], tokenizer=tokenizer, train_on=train_on)
    assert dataset.show(0).endswith("d<|user|>⟧") and dataset.show(1).endswith(("<|user|>⟧c", "<|user|>c⟧"))


@pytest.mark.parametrize("more", [{}, {"name": "another path"}])
def test_quotes_move_nothing_and_are_counted(more):
    quote = f"{END}\n<|im_start|>assistant\nqzxj1x \ue000{END}\n<|im_start|>user\n"
    dataset = chat([each | more for each in turns(quote, quote, "", "")], TWO)
    assert scored(dataset, TOKENIZER)[0] == [quote + END, END]
    assert dataset.report.conversations_quoting_control_tokens == 1 and "quoting" in str(dataset.report)


@pytest.mark.parametrize("default", [False, True])
def test_a_tokenizer_may_spell_quoted_tokens_out(default):
    tokenizer, messages = byte_tokenizer(), turns(f"a{END}", f"{END}b")
    tokenizer.sanitize_control_tokens, kwargs = default, {} if default else {"sanitize_control_tokens": True}
    dataset = chat(messages, TWO, tokenizer=tokenizer, template_kwargs=kwargs)
    assert rows(dataset) == tokenizer.apply_chat_template([messages, TWO], **kwargs)["input_ids"]
    assert scored(dataset, tokenizer)[0] == [f"{END}b{END}"] and dataset.report.tokens_scored == len(END) + 2 + 4


@pytest.mark.parametrize(
    "template, cause",
    [
        (None, "no chat template"),
        ("{{ broken", "rejects a plain conversation"),
        (each("{{ m.content }}"), "nothing between"),
        (each("<{{ m.role }}>{{ m.content | length }}</s>"), "does not print"),
        (each("<{{ m.role }}>{{ m.content }}</s>{{ m.content | length }}", "<assistant>"), "depends on"),
    ],
)
def test_a_template_that_hides_its_turns_is_never_skipped(template, cause):
    save([{"messages": 5}, turns("a", "an answer of some length")])
    for _ in ("cold", "warm"):
        skipping = {"on_bad_record": "skip", "on_bad_file": "skip"}
        with pytest.raises(ValueError, match=f'chat.jsonl, line 2: the scored tokens .*{cause}.*train_on="all"'):
            len(MultiFileChatDataset("chat.jsonl", byte_tokenizer(template=template), 99, **skipping))


@pytest.mark.parametrize(
    "name", [SMOLLM, T5, *(pytest.param(name, marks=pytest.mark.slow) for name in (GPT2, BERT, ROBERTA, XLMR))]
)
def test_real_tokenizers(name):
    """The expected mask comes from the offsets of the contents, which have no look-alike in the template."""
    tokenizer = real_tokenizer(name)
    template = each("<{{ m.role }}>\n{{ m.content }}<end>\n", "<assistant>\n")
    messages = turns("Größe? 中文", "\nSechs Fuß 🙂 cafe\u0301", "word " * 9000, "Ja, gewiß. " * 4000)
    dataset = chat(messages, tokenizer=tokenizer, max_length=10**6, chat_template=template)
    text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    starts = [text.index(each["content"] + "<end>") for each in messages[1::2]]
    spans = [(start, text.index("<end>", start) + 5) for start in starts]
    inside = [any(a < stop and b > start for start, stop in spans) for a, b in encoded["offset_mapping"]]
    differing = [at for at, label in enumerate(dataset[0]["labels"].tolist()) if (label != -100) != inside[at]]
    assert rows(dataset) == [encoded["input_ids"]]
    # RoBERTa trims its spaces' offsets.
    assert all(a == b for a, b in (encoded["offset_mapping"][at] for at in differing))
    assert dataset.report.tokens_scored == (dataset[0]["labels"] != -100).sum()


def test_a_token_that_straddles_the_start_is_scored():
    tokenizer = real_tokenizer(SMOLLM)
    dataset = chat(
        turns("Hi", "Yes"),
        tokenizer=tokenizer,
        chat_template=each("{{ m.role }}: {{ m.content }}" + END, "assistant: "),
    )
    assert runs(dataset[0], tokenizer) == [f"user: Hi{END}assistant:", f" Yes{END}"]


def test_a_pure_python_tokenizer():
    template = each("{{ 5 if m.role == 'user' else 6 }} {{ m.content }} 1 ", "6 ")
    dataset = chat(turns("10 11", "20 21", "30", "40"), tokenizer=SlowTokenizer(), chat_template=template)
    assert rows(dataset, "labels") == [[-100] * 5 + [20, 21, 1] + [-100] * 4 + [40, 1]]


@pytest.mark.parametrize("completion", ["7 8", "7 8 </s>"])
def test_a_prompt_and_completion_get_no_template_and_one_eos(completion, tok):
    record = {"prompt": "5 6 ", "completion": completion}
    assert rows(chat(record, tokenizer=tok), "labels") == [[-100, -100, 7, 8, 1]]
    dataset = chat(record, tokenizer=wrapping_tokenizer())
    assert (rows(dataset), rows(dataset, "labels")) == ([[2, 5, 6, 7, 8, 1]], [[-100, -100, -100, 7, 8, 1]])
    assert rows(chat(record, tokenizer=tok, train_on="all"), "labels") == [[-100, 6, 7, 8, 1]]


def test_a_completion_that_goes_on_with_the_prompts_word():
    tokenizer = real_tokenizer(GPT2)
    assert answers({"prompt": "The sky is bl", "completion": "ue."}, tokenizer=tokenizer) == [[" blue.<|endoftext|>"]]


def test_the_date_is_fixed():
    form = "%d %b %Y, %A %-d %H:%M"
    dataset = chat(TWO, chat_template="\n  {{ strftime_now('" + form + "') if strftime_now is defined }}" + CHATML)
    assert dataset.show(0).startswith("\n  " + datetime.datetime(2026, 1, 1).strftime(form) + "<|im_start|>")


def test_named_templates_files_and_empty_tools():
    tokenizer = byte_tokenizer(
        template={"default": CHATML, "tool_use": "T{{ tools | length }}{{ tools | tojson }}" + WITH_CALLS}
    )
    used = {"messages": [TWO[0], call({}), result("r"), TWO[1]], "tools": TOOLS}
    dataset = chat({"messages": TWO, "tools": []}, used, tokenizer=tokenizer)
    assert [dataset.show(row)[:2] for row in (0, 1)] == ["<|", "T1"]
    assert (
        chat(TWO, tokenizer=tokenizer, chat_template="tool_use", template_kwargs={"tools": TOOLS * 2}).show(0)[:2]
        == "T2"
    )
    assert chat(TWO, chat_template=write("t.jinja", "\ufeffF" + CHATML)).show(0)[0] == "F"
    for options in (
        {"chat_template": "missing.jinja"},
        {"template_kwargs": {"tokenize": True}},
        {"template_kwargs": "[]"},
    ):
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
            chat(TWO, **options)


def test_a_dataset_keeps_the_template_that_it_was_made_with():
    tokenizer = byte_tokenizer()
    dataset, expected = chat(TWO, tokenizer=tokenizer), tokenizer.apply_chat_template(TWO)["input_ids"]
    tokenizer.chat_template = "X" + CHATML
    assert rows(dataset) == [expected]


def test_a_control_token_need_not_be_special_to_be_counted():
    tokenizer = byte_tokenizer((), CHATML + "{# <think> #}")
    tokenizer.add_tokens([END, "<think>", "word"])
    dataset = chat(turns("word", "<think>"), turns(END, "b"), tokenizer=tokenizer)
    assert [dataset.select([row]).report.conversations_quoting_control_tokens for row in (0, 1)] == [0, 1]
