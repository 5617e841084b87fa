# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: test lint test-slow test-gpu demo bench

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

# This one downloads nothing: it uses $(PYTHON), which must have the build tools and the test extra's packages.
test-gpu:
	$(PYTHON) -c 'import torch; print(torch.cuda.get_device_name())'
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --no-index --editable .
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto -k cuda tests
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(PYTHON) -m pytest -q -k 'cuda and not random' tests/kernels/test_engines.py
	$(PYTHON) -m bench --device cuda --seconds 0.1 --headline

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

bench: $(VENV)/installed
	$(BIN)/python -m bench
