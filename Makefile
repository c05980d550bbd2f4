# Each target sets up what it needs in .venv. FASTGAT_DATA names a folder of public graphs (docs/data.md);
# without it, tests of real graphs are skipped and benchmarks use a synthetic one.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST ?= $(VENV)/oldest
NEWEST ?= $(VENV)/newest
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
TESTING := env PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1
# For the environment that is their argument.
pip_in = $(BIN)/uv pip install --quiet --no-cache --python $(1)/bin/python
pytest_in = env PATH="$(abspath $(1)/bin):$$PATH" OMP_NUM_THREADS=1 pytest --quiet
# Torch finds the compiler backend "fastgat" in the package's metadata, so that environment needs a copy.
announce_in = cp -r $(VENV)/lib/*/site-packages/fastgat_kernels-*.dist-info $(1)/lib/*/site-packages
ON_OLDEST := tests/integration tests/compat tests/swap
# Ninja would try to join the job server of `make --jobs`, which it cannot reach.
unexport MAKEFLAGS
# Behind a name, or `make --dry-run` would run it without passing that option on.
TWO_AT_ONCE := $(MAKE) --jobs 2 --no-print-directory
# A first `make test` compiles the kernels while it installs the packages.
ifeq ($(MAKECMDGOALS),test)
MAKEFLAGS += --jobs=2
endif
# Packages are installed without bytecode, so Python must be able to keep what it compiles.
unexport PYTHONDONTWRITEBYTECODE
NATIVE := setup.py pyproject.toml CMakeLists.txt $(shell find csrc -type f)
# The compute capabilities of this machine's GPUs, if it has any.
GPUS = $(sort $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | grep '^[0-9.]*$$'))
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')

.PHONY: help build demo test test-oldest test-oldest-quick test-newest lint format sanitize emulate-cuda
.PHONY: emulate-triton compile-triton emulate-arm emulate-arm-quick cross cross-macos cross-windows wheel bench
.PHONY: gpu-check clean

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 20

$(VENV)/.created:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.run $(VENV)/.cross $(VENV)/.wheel: $(VENV)/.%: requirements/%.txt | $(VENV)/.created
	$(PIP) --no-compile -r $<
	@touch $@

# A CUDA build of torch brings the Triton that fits it.
$(VENV)/.dev: requirements/dev.txt requirements/test.txt $(VENV)/.run
	$(PIP) --no-compile -r $<
ifeq ($(shell uname -sm),Linux x86_64)
	$(PIP) --no-deps dgl==2.1.0
	$(BIN)/python -c 'import triton' 2>/dev/null || $(PIP) triton==3.6.0
endif
	@touch $@

# These have the same Python as .venv, so they load the same compiled modules. On x86 their torch is a CUDA
# build of 5 GB, which uv unpacks several times faster than pip.
$(OLDEST)/.installed: requirements/oldest.txt
$(NEWEST)/.installed: requirements/newest.txt
$(OLDEST)/.installed $(NEWEST)/.installed: requirements/test.txt | $(VENV)/.dev
	$(BIN)/python -m venv --clear --without-pip $(@D)
	$(call pip_in,$(@D)) -r $(filter-out requirements/test.txt,$^)
ifeq ($(shell uname -sm),Linux x86_64)
	$(call pip_in,$(@D)) --no-deps dgl==2.1.0
endif
	@touch $@

# Triton alone, in a folder that PYTHONPATH puts before .venv's own.
$(VENV)/triton/.installed: requirements/triton.txt | $(VENV)/.dev
	rm -rf $(@D)
	$(BIN)/uv pip install --quiet --no-cache --no-deps --python $(BIN)/python --target $(@D) -r $<
	@touch $@

# The build needs no torch, so it can run while that is being installed.
$(VENV)/.built: $(NATIVE) | $(VENV)/.created
	$(PIP) --no-deps --editable .
	@touch $@

# Only what this machine runs. `build` does not take it for its own, and compiles the rest.
$(VENV)/.built-here: $(NATIVE) | $(VENV)/.created
	FASTGAT_CPU=$(or $(FASTGAT_CPU),native) FASTGAT_CUDA=$(or $(FASTGAT_CUDA),$(if $(GPUS),,0)) \
	  TORCH_CUDA_ARCH_LIST="$(or $(TORCH_CUDA_ARCH_LIST),$(GPUS))" $(PIP) --no-deps --editable .
	@touch $@

build: $(VENV)/.built $(VENV)/.run ## Compile all kernels and install fastgat in .venv

demo: ## Compile the kernels for this machine, check them, train a GAT and benchmark it
	@$(TWO_AT_ONCE) $(VENV)/.run $(or $(wildcard $(VENV)/.built),$(VENV)/.built-here)
	$(BIN)/fastgat check
	$(BIN)/fastgat train
	$(BIN)/fastgat bench

test: $(VENV)/.dev build ## Run the tests but Triton's; ARGS goes to pytest
	$(TESTING) pytest --quiet --numprocesses auto --dist worksteal --ignore tests/triton $(ARGS)

test-oldest: $(OLDEST)/.installed build ## Test PyTorch's features and the drop-ins on the oldest torch and PyG
	$(call announce_in,$(OLDEST))
	$(call pytest_in,$(OLDEST)) --numprocesses auto --dist worksteal $(ON_OLDEST) $(ARGS)

test-oldest-quick: $(OLDEST)/.installed build ## The part of test-oldest that CI runs
	$(call pytest_in,$(OLDEST)) $(ON_OLDEST) -m quick_on_oldest $(ARGS)

# It upgrades on every run, or the environment would keep what was newest when it was made.
test-newest: $(NEWEST)/.installed build ## Run all tests on the newest torch and PyG
	$(call pip_in,$(NEWEST)) --upgrade -r requirements/newest.txt
	$(BIN)/uv pip list --quiet --python $(NEWEST)/bin/python | grep -E '^(torch|torch-geometric|triton) '
	$(call announce_in,$(NEWEST))
	$(call pytest_in,$(NEWEST)) --numprocesses auto --dist worksteal $(ARGS)

lint: $(VENV)/.dev ## Check formatting, lint and types
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/mypy

format: $(VENV)/.dev ## Format the Python and the C++
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CXX_FILES)

sanitize: $(VENV)/.dev ## Test the CPU kernels under ASan and UBSan
	$(TESTING) python -m tests.sanitize $(ARGS)

emulate-cuda: $(VENV)/.dev build ## Test the CUDA kernels on the host: under ASan and UBSan, then at full size
	$(TESTING) python -m tests.cuda.emulate $(ARGS)

emulate-triton: $(VENV)/.dev build ## Test the Triton kernels under the interpreter
	$(TESTING) TRITON_INTERPRET=1 FASTGAT_TEST_TARGETS=triton pytest --quiet tests/contract tests/triton $(ARGS)

compile-triton: $(VENV)/triton/.installed build ## Check what two releases of Triton make of the kernels
	$(TESTING) pytest --quiet tests/triton $(ARGS)
	$(TESTING) PYTHONPATH=$(VENV)/triton pytest --quiet tests/triton -k "not sm_80" $(ARGS)

emulate-arm: $(VENV)/.dev ## Cross-compile for aarch64, and run the contract suite under qemu
	$(TESTING) python -m tests.platforms.arm $(ARGS)

emulate-arm-quick: $(VENV)/.dev ## The part of emulate-arm that CI runs
	$(TESTING) python -m tests.platforms.arm --quick

cross: cross-macos cross-windows ## Compile and link with Clang for macOS and Windows; cross-macos does one

cross-macos cross-windows: cross-%: $(VENV)/.dev $(VENV)/.cross
	$(TESTING) python -m tests.platforms.cross $* $(ARGS)

# The wheel is built from the source archive, so nothing that lies in the checkout can get into it.
wheel: $(VENV)/.wheel ## Build a manylinux wheel in dist/
	rm -rf build/wheel
	$(BIN)/python -m build --outdir build/wheel
	$(TESTING) auditwheel repair --wheel-dir dist build/wheel/*.whl

bench: $(VENV)/.dev build ## Measure every speed in docs/performance.md; ARGS instead goes to benchmarks/suite.py
	$(BIN)/python $(if $(ARGS),benchmarks/suite.py $(ARGS),benchmarks/manual.py)

gpu-check: ## On a GPU, with the torch already installed: prove, tune and report; ARGS names one
	exec $(PYTHON) -m tests.gpu_check $(ARGS)

clean: ## Remove what was built
	rm -rf build dist *.egg-info fastgat/*.so $(VENV)/.built $(VENV)/.built-here
