"""Runs the `hf-multifile` command as `python -m hf_multifile`."""

import sys

from hf_multifile.cli import main

if __name__ == "__main__":
    sys.exit(main())
