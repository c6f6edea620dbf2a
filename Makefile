PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-all check bench bench-quality gpu-wheels gpu-check test-xla test-install

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,bench]'
	touch $@

demo: .venv/installed
	$(BIN)/maskwright demo --out runs/demo
	@echo 'Before those, run: source $(BIN)/activate'

# Exports must load there too. It is only put on one test's path.
.venv/transformers-4: .venv/installed
	$(BIN)/pip install --quiet --upgrade --no-deps --target $@ transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2

PYTEST = $(BIN)/pytest --numprocesses 2 --dist worksteal

test test-all: export MASKWRIGHT_TRANSFORMERS_4 = $(CURDIR)/.venv/transformers-4
test: .venv/installed .venv/transformers-4
	tests/private-network $(PYTEST) -m 'not slow and not hub' $(ARGS)

# Only the last part needs the network.
test-all: test
	tests/private-network $(PYTEST) -m 'slow and not hub' --durations 30
	$(PYTEST) -m hub

check: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed
	$(BIN)/python benchmarks/race.py $(ARGS)

bench-quality: .venv/installed
	$(BIN)/python benchmarks/quality.py $(ARGS)

# What users get: the newest versions that the ranges admit, and the default build of torch. Takes about 8 GB of TMPDIR.
# For the pinned versions: make test-install ARGS='--constraint constraints.txt'
test-install:
	$(PYTHON) tests/check_install.py $(ARGS)

# What a machine with torch and the usual scientific packages may lack, or have too old. GPU_PYTHON is its version.
GPU_PYTHON ?= 3.12
gpu-wheels:
	rm -f wheels/*.whl
	$(PYTHON) -m pip download --quiet --dest wheels --constraint constraints.txt --only-binary=:all: \
		--python-version $(GPU_PYTHON) $(foreach glibc,2014 _2_17 _2_28,--platform manylinux$(glibc)_x86_64) \
		bm25s loky pydantic rensa sentencex transformers typer w3lib xopen
	rm wheels/numpy-*

# Runs offline, on whichever torch the GPU's machine has. Any wheels are unpacked beside its packages, not into them.
gpu-check: CHECKER = $(firstword $(wildcard $(BIN)/python) $(PYTHON))
gpu-check:
	$(if $(wildcard $(BIN)/python),,$(if $(wildcard wheels/*.whl),\
		$(CHECKER) -m pip install --quiet --no-index --no-deps --no-compile --upgrade --target .venv-gpu wheels/*.whl))
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/.venv-gpu$${PYTHONPATH:+:$$PYTHONPATH} $(CHECKER) benchmarks/gpu_check.py $(ARGS)

# torch_xla needs the torch of its own version, and so an environment of its own.
.venv-xla/installed: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet torch==2.9.0 torch_xla==2.9.0 pytest --editable .
	touch $@

test-xla: .venv-xla/installed
	PJRT_DEVICE=CPU TPU_SKIP_MDS_QUERY=1 CPU_NUM_DEVICES=2 tests/private-network .venv-xla/bin/pytest tests/runtime/test_xla.py
