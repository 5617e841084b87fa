# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test lint test-slow demo bench

$(VENV)/installed: pyproject.toml $(wildcard csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet scikit-build-core nanobind ninja
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[test]'
	touch $@

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Triton's interpreter must be chosen before Triton is imported, so it has a run of its own.
test: lint
	TRITON_INTERPRET=1 $(BIN)/pytest -q -n 2 -m 'engines and not slow'
	$(BIN)/pytest -q -n 2

test-slow: $(VENV)/installed
	$(BIN)/pytest -q -m slow tests

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

bench: $(VENV)/installed
	$(BIN)/python -m bench
