"""Makes a release's fixture: small files, their token cache, the rows that it gave, and its documented names.

    PYTHONPATH=RELEASED_CHECKOUT:tests python tests/release/record.py tests/release/COMMIT.tar.xz

A fixture is made once, by the released code, and never made again.
"""

import csv
import gzip
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chats import save, turns
from helpers import EOS, documents, jsonl, text, write
from release import cases
from servers import local_hub

import hf_multifile
from hf_multifile.reading import slices


def write_files():
    odd = [ids[1 - len(ids) % 2 :] for ids in documents(150, 19, shortest=3)]  # so that no row is an EOS alone
    texts = [text(ids + [EOS] * (at % 7 == 0)) for at, ids in enumerate(odd)]
    for at in range(3):
        write(f"files/text/{at}.txt", texts[at])
    write("files/text/long.txt", "".join(item + "\n" * (1 + at % 2) for at, item in enumerate(texts[3:40])))
    write("files/text/big.jsonl", jsonl(texts[40:80]))
    write("files/text/zipped.jsonl.gz", gzip.compress(jsonl(texts[80:100]).encode()))
    write("files/text/array.json", json.dumps([{"text": item} for item in texts[100:110]]))
    write("files/text/table.csv", "id,text\n" + "".join(f"1,{item}\n" for item in texts[110:120]))
    write("files/text/table.tsv", "id\ttext\n" + "".join(f"1\t{item}\n" for item in texts[120:130]))
    pq.write_table(pa.table({"text": texts[130:140]}), "files/text/table.parquet")
    write("members/p10.txt", "\n".join(texts[140:145]))
    write("members/p2.jsonl", jsonl(texts[145:]))
    write("members/README.md", "5")
    shutil.make_archive("files/text/members", "zip", "members")
    with tarfile.open("files/text/members.tar.gz", "w:gz") as archive:
        for name in ("p10.txt", "p2.jsonl"):
            archive.add(f"members/{name}", name)
    write("files/bad.jsonl", jsonl(texts[:20]) + '{"text": null}\n' + jsonl(texts[20:30]))
    write("files/own.bar", "|".join(texts[:30]))
    pairs = list(zip(map(text, documents(40, 12, 1)), map(text, documents(40, 12, 2)), strict=True))
    write("files/pairs.tsv", "".join(f"{source}\t{target}\n" for source, target in pairs))
    with open("files/pairs.csv", "w", newline="") as file:
        csv.writer(file).writerows([("en", "de"), *pairs])
    for side, language in enumerate(("en", "de")):
        write(f"files/pairs.{language}", "\n".join(pair[side] for pair in pairs))
    scored = ({"text": item, "title": str(5 + at), "score": at % 4} for at, item in enumerate(texts[60:100]))
    save(scored, "files/scored.jsonl")
    save([turns(*pair) for pair in pairs], "files/chat.jsonl")


def documented_surface():
    """The names and flags that the release's manual shows, with their parameters."""
    root = Path(hf_multifile.__file__).parent.parent
    manual = "".join(path.read_text() for path in (root / "README.md", *root.glob("docs/**/*.md")))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", manual, re.DOTALL))
    words = set(re.findall(r"(?:--)?\w+", code))
    return {name: parameters for name, parameters in cases.surface().items() if name.rpartition(".")[2] in words}


def answers():
    with pytest.MonkeyPatch.context() as monkeypatch, local_hub(monkeypatch) as hub:
        hub.push({f"data/{name}": Path("files/text", name).read_bytes() for name in ("big.jsonl", "table.parquet")})
        datasets = cases.DATASETS | cases.SINCE_0_3
        described = {name: cases.describe_with_splits(make()) for name, make in datasets.items()}
    return {"datasets": described, "surface": documented_surface()}


def main():
    target = Path(sys.argv[1]).absolute()
    slices.PART_BYTES = cases.PART_BYTES
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["HF_MULTIFILE_CACHE"] = "cache"
        write_files()
        write("answers.json", json.dumps(answers()))
        with tarfile.open(target, "w:xz") as archive:
            for name in ("files", "cache", "answers.json"):
                archive.add(name)


if __name__ == "__main__":
    main()
