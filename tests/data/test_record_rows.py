import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from chats import byte_tokenizer, save, turns
from helpers import (
    EOS,
    GPT2,
    T5,
    number_tokenizer,
    pairs_in,
    real_tokenizer,
    rows,
    text,
    tiny_model,
    write,
    write_pairs,
)

from hf_multifile import BadRecordError, MultiFileChatDataset, MultiFileDataset, MultiFilePairDataset, mix
from hf_multifile.data.rows import table_of


def both(dataset):
    return list(zip(rows(dataset), rows(dataset, "labels"), strict=True))


def test_every_way_to_store_pairs(tok, tiny_pieces):
    pairs = write_pairs("a.tsv", 90)
    texts = [(text(source), text(target)) for source, target in pairs]
    write("a.txt", "".join(f"{a} ||| {b}\r\n\r\n" for a, b in texts))
    write("a.csv", "DE;id;en\n" + "".join(f"{b};0;{a}\n" for a, b in texts))
    write("a.jsonl", "".join(json.dumps({"translation": {"en": a, "de": b}}) + "\n" for a, b in texts))
    for side, language in enumerate(("en", "de")):
        write(f"w/p2.{language}.gz", gzip.compress("\n".join(pair[side] for pair in texts[:50]).encode()))
        write(
            f"w/p10.{language}", "\n".join(pair[side].replace(" ", "\t", 1) for pair in texts[50:]) + "\n" * (1 + side)
        )
    shutil.make_archive("w", "gztar", "w")
    for files, options in [
        ("a.tsv", {}),
        ("a.txt", {"delimiter": " ||| "}),
        ("a.csv", {"columns": ("en", "de")}),
        ("a.jsonl", {"columns": ("translation.en", "translation.de")}),
        ("w/*.en*", {"target_files": "w/*.de*"}),
        ("w.tar.gz::*.en*", {"target_files": "w.tar.gz::*.de*"}),
    ]:
        assert pairs_in(MultiFilePairDataset(files, tok, 99, **options)) == pairs


def test_ids_are_the_tokenizers_own():
    t5, gpt2 = real_tokenizer(T5), real_tokenizer(GPT2)
    source, target = '"A dog runs.', "Ein Hund läuft über die Wiese."
    write("a.tsv", f"{source}\t{target}\n")
    for target_tokenizer, end in (t5, []), (gpt2, [gpt2.eos_token_id]):  # GPT-2's puts nothing after a text
        dataset = MultiFilePairDataset("a.tsv", t5, 99, source_prefix="translate: ", target_tokenizer=target_tokenizer)
        assert both(dataset) == [
            (t5(f"translate: {source}").input_ids, target_tokenizer(text_target=target).input_ids + end)
        ]
    cut = MultiFilePairDataset("a.tsv", t5, 4, too_long="truncate")[0]
    expected = t5(source, text_target=target, truncation=True, max_length=4)
    assert (cut["input_ids"].tolist(), cut["labels"].tolist()) == (expected.input_ids, expected.labels)


def test_target_mode_and_languages_are_in_the_key():
    class Languages(type(number_tokenizer())):
        tgt_lang, shift = "de", 0

        def __call__(self, text=None, text_target=None, **options):
            shift = {"de": 1, "fr": 2}[self.tgt_lang] if text_target else 0
            ids = super().__call__(text or text_target, **options)["input_ids"]
            return {"input_ids": [[id_ + shift * (id_ == 50) for id_ in row] for row in ids]}

    tokenizer = number_tokenizer()
    tokenizer.__class__ = Languages
    assert pairs_in(MultiFilePairDataset(write("a.tsv", "50\t50\n"), tokenizer, 9)) == [([50], [51])]
    tokenizer.tgt_lang = "fr"
    assert pairs_in(MultiFilePairDataset("a.tsv", tokenizer, 9)) == [([50], [52])]


def test_sources_alone(tok):
    dataset = MultiFilePairDataset(write("a.en", "5 6\n\n7\n"), tok, 9)
    assert [list(item) for item in dataset] == [["input_ids"]] * 2
    assert (rows(dataset), dataset.locate(1)) == ([[5, 6], [7]], [("a.en", 3)])
    assert rows(MultiFilePairDataset(write("b.en", "5\t6\n"), tok, 9, columns=["source"])) == [[5, 6]]
    with pytest.raises(BadRecordError, match="a.en, line 1: it has no target"):
        len(MultiFilePairDataset("*.en", tok, 9))


def test_a_blank_side_is_left_out_as_a_pair(tok):
    dataset = MultiFilePairDataset(write("a.en", "5\n\n7\n8\n"), tok, 9, target_files=write("a.de", "15\n16\n \n18\n"))
    assert (pairs_in(dataset), dataset.report.records_skipped) == ([([5], [15]), ([8], [18])], 2)
    assert dataset.locate(1) == [("a.en", 4)]


def test_bad_pairs(tok, tiny_pieces):
    with pytest.raises(ValueError, match="a.en has 3 lines but a.de has 2"):
        len(MultiFilePairDataset(write("a.en", "5\n6\n7\n"), tok, 9, target_files=write("a.de", "5\n6\n")))
    with pytest.raises(ValueError, match="matches 2 file.* matches 1"):
        MultiFilePairDataset("a.*", tok, 9, target_files="a.de")
    for line, columns in ("5\t6\t7\n", 3), ("5\n", 1):
        with pytest.raises(BadRecordError, match=f"a.tsv, line 301: it has {columns} column"):
            len(MultiFilePairDataset(write("a.tsv", "5\t6\n" * 300 + line * 120), tok, 9))
    with pytest.raises(ValueError, match="columns="):
        len(MultiFilePairDataset(write("a.csv", "en,de\n5,6\n"), tok, 9))


def test_length_filters(tok):
    write("a.tsv", "5\t6 7\n5 6\t6 7\n5 6\t6 7 8\n")
    dataset = MultiFilePairDataset("a.tsv", tok, 3, min_tokens=2, too_long="drop")
    assert (pairs_in(dataset), dataset.report.tokens_dropped) == ([([5, 6], [6, 7])], 8)


def test_long_pairs_are_refused_once_with_the_longest_and_the_choices(tok):
    write("a.tsv", "5 6 7 8 9\t6\n5\t6\n5\t6 7 8 9 10 11\n5 6 7 8\t6\n")
    with pytest.raises(BadRecordError) as error:
        len(MultiFilePairDataset("a.tsv", tok, 4))
    assert str(error.value) == (
        "a.tsv, line 3: the target has 7 tokens. It is the longest of 2 pair(s) over max_length=4, which are 50.0% of "
        'all. Pass max_length=7 to keep them whole, too_long="truncate" to keep their start, or too_long="drop".'
    )
    with pytest.raises(BadRecordError, match="max_length=5 and max_target_length=7 to keep"):
        len(MultiFilePairDataset("a.tsv", tok, 4, max_target_length=3))
    assert len(MultiFilePairDataset("a.tsv", tok, 7)) == len(MultiFilePairDataset("a.tsv", tok, 5, max_target_length=7))


@pytest.mark.parametrize("wrap", [None, "$A </s>", "<s> $A </s>"])
@pytest.mark.parametrize("limit", [4, 99])
def test_pairs_get_no_special_token_twice(wrap, limit, tiny_pieces):
    pairs, tokenizer = write_pairs("clean.tsv", 90, 5), number_tokenizer(wrap)
    start, end = "<s> " * (wrap == "<s> $A </s>"), " </s>" * bool(wrap)
    lines = (
        f"{start * (at % 2)}{text(source)}{end * (at % 3 == 0)}\t{start * (at % 5 == 0)}{text(target)} </s>\n"
        for at, (source, target) in enumerate(pairs)
    )
    files = "clean.tsv", write("own.tsv", "".join(lines))
    clean, own = (MultiFilePairDataset(file, tokenizer, limit, too_long="truncate") for file in files)
    assert both(own) == both(clean) and own.lengths.tolist() == clean.lengths.tolist()
    assert all(labels.count(EOS) == 1 for labels in rows(own, "labels"))
    assert own.report.tokens == len(Path("own.tsv").read_text().split())
    assert own.report.tokens_served + own.report.tokens_added == sum(len(a + b) for a, b in both(own))


@pytest.mark.parametrize("name", ["MBart50Tokenizer", "MBartTokenizer", "NllbTokenizer"])
@pytest.mark.parametrize("side", ["src_lang", "tgt_lang"])
def test_a_language_that_the_tokenizer_lacks_is_an_error(name, side, caplog):
    words = [("<s>", 0.0), ("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁a", -1.0)]
    is_nllb = name == "NllbTokenizer"
    tokenizer = getattr(transformers, name)(
        vocab={word: at for at, (word, _) in enumerate(words)} if is_nllb else words
    )
    english, german = ("eng_Latn", "deu_Latn") if is_nllb else ("en_XX", "de_DE")
    tokenizer.tgt_lang = german
    assert len(MultiFilePairDataset(write("a.tsv", "a\ta\n"), tokenizer, 9)) == 1
    assert f"inputs are marked as {english}, and the targets as {german}" in caplog.text
    setattr(tokenizer, side, "de")
    with pytest.raises(ValueError, match=f"{side} is 'de', which is none of its languages.*{german}"):
        len(MultiFilePairDataset("a.tsv", tokenizer, 9))


@pytest.mark.parametrize("kind", ["t5", "mbart", "m2m_100"])
def test_the_collator_shifts_as_the_model_does(kind, tok):
    write_pairs("a.tsv", 4)
    sizes = {
        f"{side}_{name}": 1 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    config = transformers.AutoConfig.for_model(kind, vocab_size=100, d_model=8, **sizes)
    model = (tiny_model("t5") if kind == "t5" else transformers.AutoModelForSeq2SeqLM.from_config(config)).eval()
    dataset = MultiFilePairDataset("a.tsv", tok, 99)
    batch = dataset.collator(model=model)(list(dataset))
    assert "decoder_input_ids" in batch
    assert torch.equal(model(**batch).logits, model(**dataset.collator()(list(dataset))).logits)


@pytest.mark.parametrize("used_before", [False, True])
def test_each_dataset_keeps_the_languages_that_it_was_made_with(used_before):
    words = [("<s>", 0.0), ("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), ("▁a", -1.0), ("▁b", -1.0)]
    tokenizer, made = transformers.MBart50Tokenizer(vocab=words), []
    languages = [("en_XX", "de_DE"), ("en_XX", "fr_XX"), ("ro_RO", "de_DE")]
    for tokenizer.src_lang, tokenizer.tgt_lang in languages:
        made.append(MultiFilePairDataset(write("a.tsv", "a\tb\n") if not made else "a.tsv", tokenizer, 9))
        if used_before:
            made[-1].prepare()
    ids = tokenizer.convert_tokens_to_ids
    expected = [(ids([source, "▁a", "</s>"]), ids([target, "▁b", "</s>"])) for source, target in languages]
    assert both(mix(made, [1, 1, 1])) == expected
    assert (tokenizer.src_lang, tokenizer.tgt_lang) == languages[-1]
    other = transformers.MBart50Tokenizer(vocab=[*words[:4], *words[:3:-1]], src_lang="en_XX", tgt_lang="de_DE")
    with pytest.raises(ValueError, match="different tokenizers"):
        len(mix([made[0], MultiFilePairDataset("a.tsv", other, 9)], [1, 1]))


@pytest.mark.parametrize("too_long", ["drop", "truncate"])
def test_each_side_has_its_own_limit(too_long, tok):
    pairs = write_pairs("a.tsv", 60)
    dataset = MultiFilePairDataset("a.tsv", tok, 4, max_target_length=9, too_long=too_long)
    assert pairs_in(dataset) == [
        (a[:4], b[:8]) for a, b in pairs if too_long == "truncate" or (len(a) <= 4 and len(b) <= 8)
    ]
    assert dataset.lengths.tolist() == [max(map(len, pair)) for pair in both(dataset)]
    assert dataset.report.tokens_served == sum(len(a + b) for a, b in pairs_in(dataset))
    batch = dataset.collator(pad_to_max_length=True)([dataset[0]])
    assert (batch["input_ids"].shape, batch["attention_mask"].shape, batch["labels"].shape) == ((1, 4), (1, 4), (1, 9))


def test_document_lengths_include_special_tokens_and_dropped_documents():
    def lengths(dataset):
        found = table_of(dataset).document_lengths()
        return {name: (limit, [int(n) for block in blocks for n in block]) for name, (limit, blocks) in found.items()}

    tokenizer = number_tokenizer("<s> $A </s>")
    pairs = MultiFilePairDataset(write("a.tsv", "5\t6 7\n5 6 7\t6\n"), tokenizer, 4, max_target_length=5)
    assert lengths(pairs) == {"source": (4, [3, 5]), "target": (5, [4, 3])}
    write("a.txt", "5\n5 6 7\n")
    assert lengths(MultiFilePairDataset("a.txt", tokenizer, 4)) == {"source": (4, [3, 5])}
    for mlm in (False, True):
        lines = MultiFileDataset("a.txt", tokenizer, 4, chunking="truncate", min_tokens=2, mlm=mlm)
        assert lengths(lines) == {"document": (4, [3, 5])}
    chats = MultiFileChatDataset(save([turns("a", "b")]), byte_tokenizer(), 99)
    assert lengths(chats) == {"conversation": (99, chats.lengths.tolist())}
