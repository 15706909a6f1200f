"""Speed and memory, as ratios from one run. docs/benchmarks.md gives the method and the current figures."""

import os

os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
