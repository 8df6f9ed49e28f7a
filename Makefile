# Needs only Python 3.11+ and make. `make test PYTHON=python3.13 VENV=.venv-3.13` tries another Python.
PYTHON ?= python3
VENV ?= .venv
VLLM_WORKERS ?= 2
# Leave it empty for a venv that is used once, and then only what is imported gets compiled.
COMPILE ?= --compile-bytecode
PLAN_LINES = tests/vllm/test_plan_lines.py
BIN = $(VENV)/bin
OLD_DUCKDB = $(TRACEFIT_CACHE)/duckdb-1.1.3 $(TRACEFIT_CACHE)/duckdb-1.4.1
RELEASES = $(TRACEFIT_CACHE)/release-b2f7ecc/installed $(TRACEFIT_CACHE)/release-b0e9d49/installed

export TRACEFIT_CACHE ?= $(HOME)/.cache/tracefit
export TRACEFIT_VLLM_VENV = $(TRACEFIT_CACHE)/vllm-0.35.0
export DO_NOT_TRACK = 1
export VLLM_NO_USAGE_STATS = 1
export UV_SYSTEM_CERTS = true
# Without cached bytecode every command that a test starts would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE
# The editable install links each file, so a new file needs a new install; a folder's date shows one.
FOLDERS := $(shell find flows replay analysis sample_traces -type d ! -name __pycache__)

# Each kind of test leaves the lines of its plans in a folder, and test-vllm puts them all to real vLLM.
GATHER = export TRACEFIT_PLAN_LINES="$(CURDIR)/build/plan-lines/$@" && \
	rm -rf "$$TRACEFIT_PLAN_LINES" && mkdir -p "$$TRACEFIT_PLAN_LINES" &&

.PHONY: demo test test-python test-installs test-system test-vllm test-vllm-servers test-vllm-last test-wheel
.PHONY: lint wheel vllm

demo: $(VENV)/installed
	$(BIN)/tracefit demo

test: $(VENV)/dev-installed
	$(GATHER) $(BIN)/pytest -n 2 --dist worksteal

# What can differ between versions of Python: imports, the standard library's parsers, numba, and the client.
test-python: $(VENV)/dev-installed
	$(BIN)/pytest -n 2 --dist worksteal tests/test_layout.py tests/test_jobs.py tests/client tests/config \
		tests/traces tests/simulator/test_scheduler.py tests/simulator/test_emulator.py tests/store/test_figures.py

# All that the slower tests install. It needs no quiet machine, so .ci/run does it beside other work.
test-installs: $(VENV)/dev-installed $(OLD_DUCKDB) $(RELEASES) vllm

vllm:
	sh tests/vllm/standin/install.sh "$(TRACEFIT_VLLM_VENV)" $(PYTHON)

# Slower tests, and those that need sshd, Chromium, an older DuckDB or the earlier releases.
test-system: $(VENV)/dev-installed wheel $(OLD_DUCKDB) $(RELEASES)
	$(GATHER) TRACEFIT_WHEEL=$$(ls "$(CURDIR)"/dist/*.whl) \
		$(BIN)/pytest -m system -n 2 --dist loadfile --no-loadscope-reorder

test-vllm: test-vllm-servers test-vllm-last

# The stand-in worker sleeps through its steps, so these keep their bounds on a busy machine.
test-vllm-servers: $(VENV)/dev-installed vllm
	$(GATHER) $(BIN)/pytest -m "vllm and not alone" --ignore $(PLAN_LINES) \
		-n $(VLLM_WORKERS) --dist loadfile --no-loadscope-reorder

# One test needs the lines of all the others' plans, and one needs a quiet machine.
test-vllm-last: $(VENV)/dev-installed vllm
	$(GATHER) $(BIN)/pytest -m vllm $(PLAN_LINES)
	$(BIN)/pytest -m alone tests/vllm

# The demo as a new user meets it: from the wheel, in a clean venv, away from the checkout.
test-wheel: wheel
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	$(PYTHON) -m venv --without-pip "$$folder/venv" && \
	$(BIN)/uv pip install -q --python "$$folder/venv/bin/python" dist/*.whl && \
	cd "$$folder" && venv/bin/tracefit demo

lint: $(VENV)/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Built through the source archive, so that no file left in build/ gets in.
wheel: | $(BIN)/uv
	rm -rf dist
	$(BIN)/uv build -q --python $(BIN)/python

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q uv

$(VENV)/installed: pyproject.toml $(FOLDERS) | $(BIN)/uv
	$(BIN)/uv pip install -q --python $(BIN)/python $(COMPILE) --reinstall-package tracefit -e .
	touch $@

$(VENV)/dev-installed: $(VENV)/installed
	$(BIN)/uv pip install -q --python $(BIN)/python $(COMPILE) -r pyproject.toml --all-extras --group dev
	touch $@

$(TRACEFIT_CACHE)/duckdb-%: | $(BIN)/uv
	$(PYTHON) -m venv --without-pip "$@"
	$(BIN)/uv pip install -q --python "$@/bin/python" duckdb==$* pytz || { rm -rf "$@"; exit 1; }

# A release, from this repository's history, as its users have it.
$(TRACEFIT_CACHE)/release-%/installed: | $(BIN)/uv
	$(PYTHON) -m venv --clear --without-pip "$(@D)"
	git archive --prefix=source/ -o "$(@D)/source.tar" $* && tar -xf "$(@D)/source.tar" -C "$(@D)"
	$(BIN)/uv pip install -q --python "$(@D)/bin/python" "$(@D)/source"
	touch "$@"
