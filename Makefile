PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# An editable install compiles no bytecode, and under PYTHONDONTWRITEBYTECODE no process caches it.
SOURCE := fedgap analyzer client experiments protocol server
# `make run GPU=1` installs the CUDA build of torch, and not the CPU build.
WANT_GPU := $(filter-out 0,$(GPU))
READY := .venv/ready$(if $(WANT_GPU),-gpu)

.PHONY: run install test test-slow test-exhaustive lint benchmark

run: $(READY)
	$(BIN)/fedgap run digits

install: $(READY)

test: $(READY)-dev
	$(BIN)/pytest -n 2 --dist worksteal

# Many of these wait for other processes, so three at a time keep two cores busy.
test-slow: $(READY)-dev
	$(BIN)/pytest -n 3 --dist worksteal -m slow

test-exhaustive: $(READY)-dev
	$(BIN)/pytest -n 2 --dist worksteal -m exhaustive

lint: $(READY)-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	.ci/types

# pfl declares Python 3.12 as its last, but runs on 3.14 once it has an event loop.
benchmark: $(READY)-dev
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[peers]"
	$(BIN)/pip install --quiet --constraint constraints.txt --no-deps --ignore-requires-python pfl
	$(BIN)/python -m benchmarks

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python deploy/install_torch.py $(if $(WANT_GPU),--gpu)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	$(BIN)/python -m compileall -q $(SOURCE)
	touch $@

$(READY)-dev: $(READY)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
