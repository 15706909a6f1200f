"""Reading files in 32 KB cuts for a bare engine. The ids are wrong at the cuts, and none are kept.

`python -m benchmarks.bare PATTERN < tokenizer.json` runs tokenizers 1.0, which cannot share an environment with
transformers.
"""

import glob
import sys
from collections.abc import Iterator

CUT, BATCH = 32 << 10, 8 << 20


def batches(pattern: str) -> Iterator[list[str]]:
    for path in sorted(glob.glob(pattern, recursive=True)):
        with open(path, encoding="utf-8") as file:
            while text := file.read(BATCH):
                yield [text[start : start + CUT] for start in range(0, len(text), CUT)]


if __name__ == "__main__":
    import tokenizers

    engine = tokenizers.Tokenizer.from_str(sys.stdin.buffer.read().decode()).compile()
    print(
        sum(len(ids) for texts in batches(sys.argv[1]) for ids in engine.encode_batch(texts, add_special_tokens=False))
    )
