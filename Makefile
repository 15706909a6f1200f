# Every target sets up what it needs. OLD=1 uses the oldest libraries that setup.cfg admits.
PYTHON ?= python3
# DeepSpeed slows every import of the Trainer, so it gets an environment of its own.
VENV := .venv$(if $(OLD),-old)$(if $(filter test-gpu,$(MAKECMDGOALS)),-gpu)
BIN := $(VENV)/bin
# Each "name>=version" of install_requires as "name==version". torch is left out: its old builds all bring CUDA.
OLDEST := $(shell sed -n '/^install_requires/,/^$$/{/torch/d;s/^ *\([^>]*\)>=\([0-9.]*\).*/\1==\2/p;}' setup.cfg)
# The S3 clients that go with the oldest fsspec, for which pip would search for minutes.
OLDEST += s3fs==2024.2.0 aiobotocore==2.12.4 boto3==1.34.106
PINS := torch==2.13.0 $(if $(OLD),$(OLDEST:%='%'))
OLD_TESTS := tests/training tests/test_{arguments,builder}.py tests/reading/test_{remote,hub,http,values}.py
PYTEST := $(BIN)/python -m pytest -q $(if $(OLD),$(OLD_TESTS))
TEST_SETUP := $(VENV)/.test$(if $(OLD),-remote)-installed
SHELL := bash

.PHONY: demo test test-slow test-install test-gpu lint dist reference benchmark

$(VENV)/.%-installed: setup.cfg
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(PINS) --editable '.$(if $(filter base,$*),,[$*])'
	touch $@

demo: $(VENV)/.base-installed
	$(BIN)/hf-multifile train \
		--train_data_files "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')/*.py" \
		--model_name_or_path openai-community/gpt2 --from_scratch \
		--config_overrides '{"n_layer": 2, "n_embd": 64, "n_head": 2}' \
		--block_size 64 --validation_split_percentage 0.2 --max_steps 120 --learning_rate 3e-3 --warmup_steps 10 \
		--logging_steps 15 --save_strategy no --report_to none --output_dir runs/demo

# Ranks wait for each other, so their tests get both cores.
test: $(TEST_SETUP)
	$(PYTEST) -m 'not slow and not ranks' -n 2
	$(PYTEST) -m 'not slow and ranks'

test-slow: $(TEST_SETUP)
	$(PYTEST) -m 'slow and not ranks' -n 2
	$(PYTEST) -m 'slow and ranks'

# The wheel is built from the sdist, so a file that the sdist lacks is noticed.
dist: $(VENV)/.test-installed
	rm -rf dist
	$(BIN)/python -m build --quiet

# The wheel on the oldest Python, and the last commit on the newest for which every dependency has a wheel.
test-install: dist
	.ci/install 3.10 "file://$(CURDIR)/$$(ls dist/*.whl)" dist/*.tar.gz
	.ci/install 3.14 "git+file://$(CURDIR)" dist/*.tar.gz

# CPU=1 runs those of the tests that can do without a GPU, on two processes.
test-gpu: $(VENV)/.test-gpu-installed
	PATH="$(CURDIR)/$(BIN):$$PATH" HF_MULTIFILE_TEST_DEVICE=$(if $(CPU),cpu,cuda) $(BIN)/python -m pytest -q -rs tests/gpu

lint: $(VENV)/.test-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32

reference: $(VENV)/.test-installed
	$(BIN)/python tests/reference.py

# transformers does not admit tokenizers 1.0, which the benchmarks run as a limit.
.venv-tokenizers/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet 'tokenizers>=1'
	touch $@

benchmark: $(VENV)/.benchmark-installed .venv-tokenizers/.installed
	$(BIN)/python -m benchmarks $(ARGS)
