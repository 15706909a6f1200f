"""The hash behind every cache key and fingerprint. Stored keys depend on it, so it never changes."""

from typing import Any

import xxhash


def digest(*values: Any, data: bytes = b"") -> str:
    """128 bits, as hexadecimal digits, of the `repr` of `values` followed by `data`."""
    hasher = xxhash.xxh3_128(repr(values).encode())
    hasher.update(data)
    return hasher.hexdigest()
