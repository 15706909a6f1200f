"""Runs `hf-multifile train`, and takes all of its flags."""

import sys

from hf_multifile.cli import main

if __name__ == "__main__" and (status := main(["train", *sys.argv[1:]])):
    sys.exit(status)
