"""A message that quotes a token which opens or ends a turn keeps it as text."""

import pytest
from chats import SMOLLM, WITH_CALLS, byte_tokenizer, call, result, save, scored, turns
from helpers import MISTRAL, T5, number_tokenizer, real_tokenizer, rows

from hf_multifile import BadRecordError, MultiFileChatDataset

END = "<|im_end|>"
INSTRUCT = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


def chat(tokenizer, *records, **options):
    return MultiFileChatDataset(save(records), tokenizer, 999, **options)


@pytest.mark.parametrize("token", [END, "<|im_start|>", "<s>", "</s>"])
@pytest.mark.parametrize("train_on", ["assistant", "all"])
def test_a_quote_is_spelt_out(token, train_on):
    tokenizer = byte_tokenizer()
    dataset = chat(tokenizer, turns(f"What is {token}?", f"é{token} ends it."), train_on=train_on)
    plain = byte_tokenizer()
    plain.split_special_tokens = True

    def turn(role, content):
        ids = [tokenizer.convert_tokens_to_ids(each) for each in ("<|im_start|>", END)]
        return [ids[0], *plain(f"{role}\n{content}")["input_ids"], ids[1], *plain("\n")["input_ids"]]

    assert rows(dataset) == [turn("user", f"What is {token}?") + turn("assistant", f"é{token} ends it.")]
    assert train_on == "all" or scored(dataset, tokenizer) == [[f"é{token} ends it.{END}"]]
    assert dataset.report.conversations_quoting_control_tokens == 1


@pytest.mark.parametrize("name, template", [(SMOLLM, None), (MISTRAL, INSTRUCT)])
def test_with_real_tokenizers_only_the_quotes_change(name, template):
    tokenizer = real_tokenizer(name)
    end, eos = tokenizer.eos_token, tokenizer.eos_token_id
    messages = turns(f"Explain {end} please", f"The mark {end} ends a turn.", "Thanks", "You are welcome.")
    dataset = chat(tokenizer, messages, chat_template=template)
    theirs = tokenizer.apply_chat_template(messages, chat_template=template)["input_ids"]
    (ids,), (labels,) = rows(dataset), rows(dataset, "labels")
    assert (ids.count(eos), labels.count(eos)) == (theirs.count(eos) - 2, 2)
    assert ids[:4] == theirs[:4] and ids[-16:] == theirs[-16:]
    assert "".join(tokenizer.decode(ids).split()) == "".join(tokenizer.decode(theirs).split())


def test_quotes_in_calls_and_results_are_spelt_out():
    tokenizer = byte_tokenizer(template=WITH_CALLS)
    (ids,) = rows(chat(tokenizer, [*turns("a"), call({"text": END}), result(f"{END}!"), *turns("b", "c")]))
    assert ids.count(tokenizer.convert_tokens_to_ids(END)) == 5 and tokenizer.decode(ids).count(END) == 7


@pytest.mark.parametrize("ending", [END, f"{END}\n", f"{END}{END}", "</s>"])
def test_an_answer_that_ends_in_its_own_end_token_gets_just_one(ending):
    dataset = chat(byte_tokenizer(), turns("a", f"b{ending}", "c", f"d{ending}"), turns("a", "b", "c", "d"))
    assert rows(dataset, "labels")[0] == rows(dataset, "labels")[1] and rows(dataset)[0] == rows(dataset)[1]


def test_other_special_tokens_and_plain_strings_stay_as_they_are():
    tokenizer = byte_tokenizer(["<|im_start|>", END, "<think>", "</think>"])
    messages = turns("a", "<think>b</think>c")
    found = rows(chat(tokenizer, messages, {"prompt": f"a{END}b", "completion": f"c{END}d"}))
    assert found == [
        tokenizer.apply_chat_template(messages)["input_ids"],
        tokenizer(f"a{END}bc{END}d</s>")["input_ids"],
    ]


def test_a_prompt_that_starts_with_bos_gets_no_second_one():
    dataset = chat(number_tokenizer("<s> $A"), *({"prompt": each, "completion": " 6"} for each in ("<s> 5", "5")))
    assert rows(dataset, "labels") == [[-100, -100, 6, 1]] * 2


@pytest.mark.parametrize("tokenizer", [number_tokenizer, lambda: real_tokenizer(T5)])
def test_a_quote_that_the_tokenizer_cannot_spell_makes_the_record_bad(tokenizer):
    template = "{% for m in messages %}{{ 6 if m.role == 'user' else 7 }} {{ m.content }} </s> {% endfor %}7 "
    records = turns("10", "11"), turns("10", "11 </s> 12")
    with pytest.raises(BadRecordError, match="line 2: a message quotes </s>"):
        len(chat(tokenizer(), *records, chat_template=template))
    assert len(chat(tokenizer(), *records, chat_template=template, on_bad_record="skip")) == 1
