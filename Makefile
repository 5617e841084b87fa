# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WORKERS ?= 2
# For test-versions: the two interpreters, and the folder for their environments.
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.14
ENVS ?= build/envs
UV := $(ENVS)/uv/bin/uv

.PHONY: test lint test-slow test-versions test-oldest test-newest test-gpu demo bench

$(VENV)/installed: pyproject.toml $(wildcard csrc/*)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet scikit-build-core nanobind ninja
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[test]'
	touch $@

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Triton's interpreter must be chosen before Triton is imported, and the shortcut before flatparams is, so each has a
# run of its own. The shortcut is the same for every engine and instruction set, so one of them runs without it.
define suite
	TRITON_INTERPRET=1 $(1)/pytest -q -n $(WORKERS) -m 'engines and not slow'
	FLATPARAMS_SHORTCUT=0 $(1)/pytest -q -n $(WORKERS) tests -k '$(WITHOUT_SHORTCUT)'
	$(1)/pytest -q -n $(WORKERS)
endef
WITHOUT_SHORTCUT := (engines or test_operand or test_faults or test_steady_state) and not (eager or avx2 or baseline)

test: lint
	$(call suite,$(BIN))

test-slow: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --no-build-isolation --editable '.[test,tensorflow]'
	$(BIN)/pytest -q -m slow tests

test-versions: test-oldest test-newest

$(UV):
	$(PYTHON) -m venv $(ENVS)/uv
	$(ENVS)/uv/bin/python -m pip install --quiet uv

# Only the library's own dependencies are held at their floors. All else is the newest that fits, as users have it.
test-oldest: $(UV)
	$(UV) venv --quiet --allow-existing --python $(OLDEST_PYTHON) $(ENVS)/oldest
	$(UV) pip compile --quiet --python $(ENVS)/oldest --resolution lowest-direct --no-deps pyproject.toml > $(ENVS)/floors.txt
	$(UV) pip install --python $(ENVS)/oldest --upgrade --constraints $(ENVS)/floors.txt --editable '.[test]'
	$(call suite,$(ENVS)/oldest/bin)

test-newest: $(UV)
	$(UV) venv --quiet --allow-existing --python $(NEWEST_PYTHON) $(ENVS)/newest
	$(UV) pip install --python $(ENVS)/newest --upgrade --editable '.[test]'
	$(call suite,$(ENVS)/newest/bin)

SANITIZED := tests/kernels/test_engines.py tests/tracing/test_axes.py tests/optim/test_coded.py \
	tests/execution/test_batches.py tests/execution/test_ranks.py tests/ensemble/test_stacked.py

# This one downloads nothing: it uses $(PYTHON), which must have the build tools and the test extra's packages.
test-gpu:
	$(PYTHON) -c 'import torch; print(torch.cuda.get_device_name())'
	$(PYTHON) -m pip install --quiet --no-build-isolation --no-deps --no-index --editable .
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto -k cuda tests
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 \
		$(PYTHON) -m pytest -q -k 'cuda and not random' $(SANITIZED)
	$(PYTHON) -m bench.peak_memory --device cuda
	$(PYTHON) -m bench --device cuda --seconds 0.1 '8-bit*' 'Adafactor*' 'Muon*' 'train*' 'max-norm*' kthvalue '*swap_'
	$(PYTHON) -m bench --device cuda --seconds 0.1 --headline --compile
	$(PYTHON) -m bench --device cuda --seconds 0.1 --headline --compile --graphs

demo: $(VENV)/installed
	$(BIN)/python examples/demo.py

bench: $(VENV)/installed
	$(BIN)/python -m bench
