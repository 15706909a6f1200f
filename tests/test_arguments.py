import dataclasses
import itertools

import pytest
import transformers
from helpers import BERT, documents, jsonl, number_tokenizer, real_tokenizer, rows, text, tiny_model, write, write_pairs
from transformers import HfArgumentParser, Seq2SeqTrainingArguments

from hf_multifile import Batching, DataArguments, MultiFileDataset, mix


@pytest.fixture(autouse=True)
def files():
    write("a.txt", "\n".join(map(text, documents(40))))
    write("b.jsonl", jsonl(documents(40, seed=1)))


def parse(flags):
    return HfArgumentParser([DataArguments, Batching]).parse_args_into_dataclasses(flags.split())[0]


def test_no_flag_collides_with_the_trainers():
    assert HfArgumentParser([DataArguments, Batching, Seq2SeqTrainingArguments]).get_default("block_size") == -1
    assert not {"seed", "cache_dir"} & set(vars(DataArguments()))


@pytest.mark.parametrize(
    "flags, options",
    [
        ("--train_data_files ?.* --block_size 8", {}),
        (
            "--train_data_files a.txt b.jsonl --block_size 8 --overlap 2 --add_eos false",
            {"overlap": 2, "add_eos": False},
        ),
        ("--train_file ?.* --max_seq_length 8 --line_by_line", {"chunking": "truncate"}),
        ("--train_data_file ?.* --block_size 8 --keep_linebreaks no", {"sample_by": "line"}),
        ("--train_file ?.* --block_size 8 --mlm --overwrite_cache --preprocessing_num_workers 1", {"mlm": True}),
        ('--train_file ?.* --block_size 8 --storage_options {"anon":true} --chunking pack', {"chunking": "pack"}),
    ],
)
def test_flags_give_the_rows_of_the_class(flags, options, tok):
    train, evaluation = parse(flags).build(tok)
    assert (rows(train), evaluation) == (rows(MultiFileDataset("?.*", tok, 8, **options)), None)


@pytest.mark.parametrize("flags", ["--min_tokens 9", "--line_by_line", "--line_by_line --mlm"])
def test_evaluation_drops_nothing(flags, tok):
    train, evaluation = parse(f"--train_file b.jsonl --validation_file b.jsonl --block_size 7 {flags}").build(tok)
    assert train.report.tokens_dropped > evaluation.report.tokens_dropped == 0


def test_splits_samples_mixes_and_streams(tok):
    whole = MultiFileDataset("a.txt", tok, 8)
    train, test = parse("--train_file a.txt --block_size 8 --validation_split_percentage 20").build(tok)
    assert list(map(rows, whole.train_test_split(0.2).values())) == [rows(train), rows(test)]
    assert test.report.tokens == pytest.approx(whole.report.tokens / 5, rel=0.25)
    flags = "--train_file a.txt --eval_data_file a.txt --block_size 8 --max_train_samples 3 --max_eval_samples 2"
    assert list(map(rows, parse(flags).build(tok))) == [rows(whole)[:3], rows(whole)[:2]]
    mixed, _ = parse("--train_file a.txt b.jsonl --train_data_weights 1 3 --total_tokens 160 --block_size 8").build(tok)
    assert [mixed.locate(row)[0].file for row in range(len(mixed))].count("a.txt") == 5 == len(mixed) / 4
    stream, _ = parse("--train_file a.txt --block_size 8 --streaming").build(tok)
    assert next(iter(stream))["input_ids"].tolist() in rows(whole)


def test_block_size_defaults_to_the_models_maximum(tok):
    data = parse("--train_file a.txt")
    assert data.build(real_tokenizer(BERT))[0].block_size == 512
    assert data.build(tok, config=tiny_model().config)[0].block_size == 1024
    with pytest.raises(ValueError, match="--block_size must be given"):
        data.build(tok)


def test_collator_flags():
    data = parse("--train_file a.txt --line_by_line --mlm --mlm_probability 1 --whole_word_mask --pad_to_max_length")
    train, _ = data.build(real_tokenizer(BERT))
    labels = data.collator(train)([train[0]])["labels"]
    assert (labels.shape, int((labels != -100).sum())) == ((1, 512), train.lengths[0] - 2)


def test_pairs(tok):
    write_pairs("p.tsv", 30)
    flags = "--pairs --train_file p.tsv --validation_file p.tsv --max_length 8"
    train, evaluation = parse(f"{flags} --too_long drop").build(tok)
    assert len(train) < len(evaluation) == 30
    for dataset in parse(flags).build(tok):
        with pytest.raises(ValueError, match="over max_length=8"):
            len(dataset)


@pytest.mark.parametrize("kind, positions", [("roberta", 510), ("xlm-roberta", 510), ("bert", 512), ("gpt2", 512)])
def test_the_default_block_size_is_one_that_the_model_takes(kind, positions):
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    config = transformers.AutoConfig.for_model(kind, vocab_size=100, max_position_embeddings=512, **sizes)
    data = parse(f"--train_file {write('long.txt', '5 ' * 600)} --mlm")
    train, _ = data.build(number_tokenizer("<s> $A </s>"), config=config)
    output = transformers.AutoModel.from_config(config)(train[0]["input_ids"][None])
    assert output.last_hidden_state.shape[1] == train.block_size == positions


def test_printing_the_flags_shows_no_secret():
    @dataclasses.dataclass
    class Own(DataArguments):
        extra: int = 3

    url = "https://kim:SECRET@host/a.txt?signature=SECRET"
    files = {f"{use}_{kind}_files": [url] for use in ("train", "eval") for kind in ("data", "target")}
    for options in {"hf": {"token": "SECRET"}}, '{"password": "SECRET"}':
        for kind in DataArguments, Own:
            assert "SECRET" not in str(data := kind(**files, storage_options=options)) and "block_size=-1" in str(data)
    assert "train_data_files='https://host/a.txt'" in str(DataArguments(train_data_files=url))


def test_the_seed_sets_a_streams_order_and_a_mixs_draw(tok):
    whole = [MultiFileDataset(name, tok, 8) for name in ("a.txt", "b.jsonl")]
    for given, seed in ({}, 0), ({"seed": 3}, 3):
        stream, _ = parse("--train_file a.txt --block_size 8 --streaming").build(tok, **given)
        assert rows(itertools.islice(stream, 20)) == rows(itertools.islice(whole[0].stream(seed=seed), 20))
        mixed, _ = parse("--train_file a.txt b.jsonl --train_data_weights 1 3 --block_size 8").build(tok, **given)
        assert rows(mixed) == rows(mix(whole, [1, 3], seed=seed))
    flags = parse("--train_file a.txt b.jsonl --train_data_weights 1 3 --block_size 8 --validation_split_percentage 20")
    (train, test), (other_train, other_test) = flags.build(tok), flags.build(tok, seed=3)
    assert rows(train) != rows(other_train) and rows(test) == rows(other_test)


def test_options_that_are_no_flags_reach_the_datasets(tok):
    options = {"reader": lambda file, name: ["5 6 7"], "reader_version": 1}
    built = parse("--train_file a.txt --validation_file b.jsonl --block_size 4").build(tok, **options)
    assert list(map(rows, built)) == [[[5, 6, 7, 1]]] * 2


@pytest.mark.parametrize(
    "flags, idle",
    [
        ("--pairs --chunking pack", "--chunking"),
        ("--columns a b --overlap 2", "--overlap"),
        ("--pairs --mlm", "--mlm"),
        ("--source_prefix 5", "--source_prefix"),
        ("--too_long drop", "--too_long"),
        ("--ignore_parts tools", "--ignore_parts"),
        ("--whole_word_mask", "--whole_word_mask"),
        ("--stream_min_pool_size 20000", "--stream_min_pool_size"),
        ("--chunking split --drop_remainder false", "--drop_remainder"),
        ("--validation_file b.jsonl --validation_split_percentage 5", "--validation_split_percentage"),
        ("--pairs --source_prefix 5 --too_long drop", None),
        ("--mlm --whole_word_mask --line_by_line", None),
    ],
)
def test_a_flag_without_effect_is_named(flags, idle, tok, caplog):
    parse(f"--train_file a.txt --block_size 8 {flags}").build(tok)
    assert [message.split(" will have no effect")[0] for message in caplog.messages] == [idle] * bool(idle)


def test_pairs_cannot_be_masked(tok):
    data = parse("--train_file a.txt --block_size 8 --pairs --mlm")
    with pytest.raises(ValueError, match="--mlm .* --pairs"):
        data.collator(data.build(tok)[0])


@pytest.mark.parametrize("more", ["", "--mlm", "--min_tokens 5", "--train_data_weights 1"])
def test_held_out_lines_keep_their_tails(more, tok):
    lines = documents(40)
    data = parse(f"--train_file a.txt --line_by_line --block_size 8 --validation_split_percentage 25 {more}")
    train, test = data.build(tok)
    cut = MultiFileDataset("a.txt", tok, 8, chunking="truncate", mlm=data.mlm, min_tokens=data.min_tokens)
    expected_train, expected_test = cut.train_test_split(0.25).values()
    assert sorted(rows(train)) == sorted(rows(expected_train))
    held_out = {expected_test.locate(row)[0].line for row in range(len(expected_test))}
    assert {test.locate(row)[0].line for row in range(len(test))} == held_out
    assert test.report.tokens_dropped == 0
    assert test.report.tokens_served == sum(len(lines[line - 1]) for line in held_out) > 8 * len(held_out)


def test_a_name_is_suggested_only_where_it_is_close(tok):
    with pytest.raises(TypeError, match=r"no option 'fim_rate'\.$"):
        MultiFileDataset("a.txt", tok, 8, fim_rate=0.5)
    with pytest.raises(TypeError, match="Did you mean 'token_cache_dir'"):
        MultiFileDataset("a.txt", tok, 8, cache_dir="x")


@pytest.mark.parametrize("more", ["", "--line_by_line", "--validation_split_by document --sample_by line"])
def test_the_test_split_of_a_sized_mix_is_small_too(more, tok):
    write("a.txt", "\n".join(map(text, documents(2000))))
    write("b.jsonl", jsonl(documents(2000, seed=1)))
    flags = "--train_file a.txt b.jsonl --train_data_weights 1 3 --total_tokens 1600 --validation_split_percentage 10"
    train, test = parse(f"{flags} --block_size 8 {more}").build(tok)
    assert train.lengths.sum() == pytest.approx(1440, abs=12) and 160 - 16 <= test.lengths.sum() <= 160
    assert test.report.sources["1"]["share"] == pytest.approx(0.75, abs=0.06) and not test.report.tokens_repeated


@pytest.mark.parametrize("by, block_size", [("document", 8), ("row", 200)])
def test_a_source_that_is_too_small_to_split_is_named_with_flags_as_typed(by, block_size, tok):
    write("b.jsonl", jsonl(documents(400)))
    write("few.jsonl", jsonl([[5] * 70, [6] * 70, [7] * 70]))
    config = write("data.yaml", "sources: {0: {train_data_files: b.jsonl}, 1: {train_data_files: few.jsonl}}")
    for data in ("--train_file b.jsonl few.jsonl --train_data_weights 1 1", f"--train_data_config {config}"):
        flags = parse(f"{data} --block_size {block_size} --validation_split_percentage 2 --validation_split_by {by}")
        with pytest.raises(ValueError, match=r"^Source 1 .*few.jsonl.* --validation_split_percentage.* --sample_by p"):
            list(map(len, flags.build(tok)))


def test_deduplicating_comes_before_the_split_and_spares_the_evaluation_files(tok):
    unlike = [[n] * 7 for n in range(5, 45)]
    write("b.jsonl", jsonl(unlike * 2))
    write("held.jsonl", jsonl(unlike[:4] * 2))
    expected = [[*ids, 1] for ids in unlike]
    train, test = parse("--train_file b.jsonl --block_size 8 --validation_split_percentage 25").build(
        tok, deduplicate=True
    )
    assert (sorted(rows(train) + rows(test)), len(test)) == (expected, 10)
    train, test = parse("--train_file b.jsonl --block_size 8 --validation_file held.jsonl").build(tok, deduplicate=True)
    assert (rows(train), rows(test)) == (expected[4:], expected[:4] * 2)
