"""A batch of rows is a plain list of dicts, which any collator takes."""

import pyarrow as pa
import pytest
import torch
import transformers
from helpers import documents, jsonl, rows, write

from hf_multifile import MultiFileDataset, mix

WANTED = [5, 0, 3]


def corpus(tok, **options):
    return MultiFileDataset(write("a.jsonl", jsonl(documents(30))), tok, 12, **options)


def joined(dataset):
    return dataset.__getitems__(WANTED)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_a_collate_function_can_hand_its_batch_to_a_library_written_in_c(is_mixed, tok):
    def collate(items):
        assert type(items) is list and {type(item) for item in items} == {dict}
        for item in list.__iter__(items):
            item.update({key: value.tolist() for key, value in item.items()})
        return pa.array(items).to_pylist()

    dataset = mix([corpus(tok), corpus(tok, overlap=2)]) if is_mixed else corpus(tok)
    batch = next(iter(torch.utils.data.DataLoader(dataset, 4, collate_fn=collate)))
    assert [item["input_ids"] for item in batch] == rows(dataset)[:4]


def test_other_collators_take_them(tok):
    dataset = corpus(tok)
    for collate in (
        torch.utils.data.default_collate,
        transformers.default_data_collator,
        transformers.DataCollatorWithPadding(tok),
        transformers.DataCollatorForLanguageModeling(tok, mlm=False),
    ):
        torch.testing.assert_close(dict(collate(joined(dataset))), dict(collate([dataset[row] for row in WANTED])))


def test_a_changed_row_is_collated_and_a_changed_batch_changes_no_row(tok):
    dataset = corpus(tok)
    items, collate = joined(dataset), dataset.collator()
    collate(items)["input_ids"].zero_()
    items[1]["input_ids"] = torch.full((12,), 7)
    del items[2]
    assert collate(items)["input_ids"].tolist() == [dataset[5]["input_ids"].tolist(), [7] * 12]
