import pytest
from helpers import BERT, documents, jsonl, real_tokenizer, rows, text, tiny_model, write, write_pairs
from transformers import HfArgumentParser, Seq2SeqTrainingArguments

from hf_multifile import Batching, DataArguments, MultiFileDataset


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
    assert (len(train) + len(test), len(test)) == (len(whole), round(len(whole) / 5))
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
    train, evaluation = parse("--pairs --train_file p.tsv --validation_file p.tsv --max_length 8").build(tok)
    assert len(train) < len(evaluation) == 30
