# Needs only Python 3.11+ and make. `make test PYTHON=python3.13 VENV=.venv-3.13` tries another Python.
PYTHON ?= python3
VENV ?= .venv
CACHE ?= $(HOME)/.cache/tracefit
BIN = $(VENV)/bin

export DO_NOT_TRACK = 1
export VLLM_NO_USAGE_STATS = 1
export TRACEFIT_VLLM_VENV = $(CACHE)/vllm-0.35.0
export UV_NATIVE_TLS = true
# The editable install links each file, so a new file needs a new install; a folder's date shows one.
FOLDERS := $(shell find flows replay analysis sample_traces -type d ! -name __pycache__)

.PHONY: demo test test-system test-vllm lint

demo: $(VENV)/installed
	$(BIN)/tracefit demo

test: $(VENV)/dev-installed
	$(BIN)/pytest

# Slower tests, and those that need sshd, Chromium or an older DuckDB.
test-system: $(VENV)/dev-installed
	$(BIN)/pytest -m system

test-vllm: $(VENV)/dev-installed
	sh tests/vllm/standin/install.sh "$(TRACEFIT_VLLM_VENV)" $(PYTHON)
	$(BIN)/pytest -m vllm

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q uv

$(VENV)/installed: pyproject.toml $(FOLDERS) | $(BIN)/uv
	$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode --reinstall-package tracefit -e .
	touch $@

$(VENV)/dev-installed: $(VENV)/installed
	$(BIN)/uv pip install -q --python $(BIN)/python --compile-bytecode -r pyproject.toml --all-extras --group dev
	touch $@
