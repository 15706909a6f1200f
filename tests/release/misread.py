"""Inputs for which the first release stored a wrong result. As a script, it makes the fixture with those results:

PYTHONPATH=RELEASED_CHECKOUT:tests python tests/release/misread.py tests/release/aac33a6-misread.tar.xz
"""

import bz2
import io
import json
import os
import sys
import tarfile
import tempfile
from pathlib import Path

import transformers
from helpers import jsonl, number_tokenizer, rows, write
from release import cases  # noqa: F401  It registers stamped://, whose memos are valid in any folder.
from tokenizers import Tokenizer, models, pre_tokenizers

from hf_multifile import MultiFileDataset

# The best way through the last word depends on whether its zeros are even in number.
LONG = "word " * 6553 + "100：" + "0" * 66


def unigram():
    scores = {"<unk>": 0, "▁word": -1, "▁100": -1, "▁10": -1, "：0": -1, "0：": -1, "00": -1, "0": -9}
    backend = Tokenizer(models.Unigram([*scores.items(), ("▁", -9)], 0))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


def tar(name, data):
    out, member = io.BytesIO(), tarfile.TarInfo(name)
    member.size = len(data)
    with tarfile.open(fileobj=out, mode="w") as archive:
        archive.addfile(member, io.BytesIO(data))
    return out.getvalue()


FILES = {
    "streams.txt.bz2": bz2.compress(b"5\n") + b"X" + bz2.compress(b"6\n")[1:],
    "joined.tar": tar("a.txt", b"5") + tar("b.txt", b"6"),
    "empty.txt.gz": b"",
    "pointer.txt": f"version https://git-lfs.github.com/spec/v1\noid sha256:{'4d' * 32}\nsize 12345\n",
    "joined.csv": "\ufefftext\n5\n\ufefftext\n6\n",
    "indented.jsonl": json.dumps({"text": "5", "tags": ["6"]}, indent=1),
    "good.txt": "7",
    "long.jsonl": jsonl([LONG]),
    "harmless.jsonl": jsonl(["word " * 9000 + "100：0"]),
}


def dataset(name):
    names, tokenizer = ([name, "harmless.jsonl"], unigram()) if name == "long.jsonl" else ([name, "good.txt"], None)
    options = {"chunking": "split", "add_eos": False, "on_bad_record": "skip"}
    return MultiFileDataset([f"stamped://{name}" for name in names], tokenizer or number_tokenizer(), 10**5, **options)


def main():
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["HF_MULTIFILE_CACHE"] = "cache"
        for name, content in FILES.items():
            write(name, content)
        write("answers.json", json.dumps({name: rows(dataset(name)) for name in list(FILES)[:-1]}))
        with tarfile.open(target, "w:xz") as archive:
            for name in sorted(os.listdir()):
                archive.add(name)


if __name__ == "__main__":
    main()
