"""From globs to records. Nothing here knows a tokenizer."""
