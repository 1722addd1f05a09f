PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The torch that the tests install. Set it empty to take the newest, or to keep the one that is there.
TORCH ?= torch==2.13.0
# cuda12 or cuda13, as the driver needs; nothing without a driver.
CUDA = $(shell $(BIN)/python -c 'from cupy_rmsnorm._runtime.compiler import matching_extra; print(matching_extra() or "")')
COMMA := ,
SANITIZED = CUPY_RMSNORM_TEST_SANITIZED=1
# sanitize and asan run in this interpreter, so that they also work where nothing can be installed.
RUN ?= $(BIN)/python

# What test-versions tries besides: the oldest torch, the oldest that can fuse, the last that cannot drop guards, the
# one that [cuda12,torch] installs, and the newest.
TORCH_VERSIONS ?= 2.6 2.7 2.8 2.10 newest
# A transformers whose caches are not served, and the oldest whose caches are.
TRANSFORMERS_VERSIONS ?= 4.54 4.57
# And the oldest JAX and the newest, which needs a newer Python than the package does.
JAX_VERSIONS ?= 0.10.0 newest
NEWEST_PYTHON ?= 3.13

.PHONY: demo test test-thorough test-downloads test-versions lint bench sanitize asan

demo: $(VENV)/.runtime
	$(BIN)/python -m cupy_rmsnorm

test: $(VENV)/.tools
	$(BIN)/python -m pytest -n auto --maxprocesses 8

test-thorough: $(VENV)/.tools
	$(BIN)/python -m pytest -n auto --maxprocesses 8 -m thorough

test-downloads: $(VENV)/.tools
	$(BIN)/python -m pip install --quiet trl
	$(BIN)/python -m pytest -m download

test-versions: $(TORCH_VERSIONS:%=test-torch-%) $(TRANSFORMERS_VERSIONS:%=test-transformers-%) $(JAX_VERSIONS:%=test-jax-%)

# Each gets an environment of its own under build/versions. uv shares the files that they have in common.
test-torch-%: $(VENV)/.tools
	$(BIN)/uv venv --quiet --allow-existing build/versions/torch-$*
	$(BIN)/uv pip install --quiet --python build/versions/torch-$* \
		$(if $(filter newest,$*),--upgrade-package torch torch,'torch==$*.*') --editable '.[bench,test]'
	$(BIN)/uv pip install --quiet --python build/versions/torch-$* --no-deps timm megatron-core
	build/versions/torch-$*/bin/python -m pytest -n auto --maxprocesses 8 -m "not gpu" tests/torch

# The main environment has pytest plugins that need its own huggingface_hub, so none is loaded by itself.
test-transformers-%: $(VENV)/.tools
	$(BIN)/uv pip install --quiet --python $(VENV) --target build/versions/transformers-$* 'transformers==$*.*' kernels
	PYTHONPATH=build/versions/transformers-$* PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/python -m pytest -p xdist.plugin -m "not gpu" tests/torch/patch/test_any_transformers.py

test-jax-%: $(VENV)/.tools
	$(BIN)/uv venv --quiet --allow-existing $(if $(filter newest,$*),--python $(NEWEST_PYTHON)) build/versions/jax-$*
	$(BIN)/uv pip install --quiet --python build/versions/jax-$* --editable . flatbuffers hypothesis pytest pytest-xdist ziglang \
		$(if $(filter newest,$*),--upgrade jax,'jax==$*')
	build/versions/jax-$*/bin/python -m pytest -n auto --maxprocesses 8 -m "not gpu" tests/jax

lint: $(VENV)/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.tools
	$(BIN)/python -m bench --check

sanitize:
	$(SANITIZED) $(RUN) -m tests.support.sanitize

asan:
	$(SANITIZED) LD_PRELOAD=$$(g++ -print-file-name=libasan.so) ASAN_OPTIONS=detect_leaks=0 \
		$(RUN) -m pytest -n auto -k emulator -m "thorough or not thorough" tests/api/test_values.py tests/api/test_fp8.py tests/api/test_properties.py

$(VENV)/.base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.runtime: $(VENV)/.base
	$(if $(CUDA),$(BIN)/python -m pip install --quiet --editable '.[$(CUDA)]')
	touch $@

# The compile tests use NVRTC 12, the oldest that is supported, unless torch or CuPy has brought 13.
$(VENV)/.tools: $(VENV)/.base
	$(BIN)/python -m pip install --quiet $(TORCH) --editable '.[torch,bench,test$(if $(CUDA),$(COMMA)$(CUDA))]'
	$(BIN)/python -m pip install --quiet --no-deps timm megatron-core  # what they ask for would replace this torch
	$(BIN)/python -m pip show --quiet nvidia-cuda-nvrtc 2>/dev/null || \
		$(BIN)/python -m pip install --quiet 'cuda-bindings<13' nvidia-cuda-nvrtc-cu12
	touch $@
