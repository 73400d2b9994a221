PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# What a drone installs, which has no torch. JetPack 6 has Python 3.10, so use that where it exists.
BASE = .venv-runtime
BASE_PYTHON ?= $(shell PYENV_VERSION=3.10 python3.10 -c 'import sys; print(sys.executable)' 2>/dev/null || echo $(PYTHON))
# The same for an emulated Jetson Orin: aarch64 Python 3.10 under qemu.
ARM = .venv-arm
ARM_PIP = $(BIN)/pip install --quiet --no-compile --upgrade --target $(ARM)/lib/python3.10/site-packages \
	--python-version 3.10 --only-binary :all: $(foreach glibc,$(shell seq 17 34),--platform manylinux_2_$(glibc)_aarch64)
BUILD_WHEEL = rm -rf $(ARM)/dist && $(BIN)/pip wheel --quiet --no-deps --no-build-isolation --wheel-dir $(ARM)/dist .
# The real pycuda, compiled for the tests' stand-in driver.
PYCUDA = $(VENV)/pycuda

.PHONY: demo test test-arm lint bench gpu-check gpu-test gpu-bench

demo: $(VENV)/.installed
	$(BIN)/reid-fast demo $(if $(DATA),--data "$(DATA)")

# One thread makes the seeded training in the tests come out the same on any number of cores.
# The tests run make themselves, which must not look for this one's job server.
test: $(VENV)/.installed $(BASE)/.installed $(if $(filter --full,$(ARGS)),$(PYCUDA)/.installed)
	MAKEFLAGS= OMP_NUM_THREADS=1 REID_BASE_ENV=$(BASE) REID_PYCUDA=$(abspath $(PYCUDA)) \
		$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

test-arm: $(ARM)/.installed
	$(BUILD_WHEEL)
	$(ARM_PIP) --no-deps $(ARM)/dist/*.whl
	OMP_NUM_THREADS=1 REID_ARM_ENV=$(ARM) $(BIN)/pytest -n 2 tests/test_arm.py $(ARGS)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TrackEval asks for an OpenCV that would overwrite ours, and needs neither that nor its other pins here.
bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps trackeval pycocotools tabulate
	$(BIN)/pip install --quiet nncf
	$(BIN)/pytest bench --benchmark $(ARGS)

# Every GPU test and benchmark, with $(PYTHON) as it is: nothing is installed or downloaded.
GPU_PYTEST = HF_HUB_OFFLINE=1 PYTHONUNBUFFERED=1 $(PYTHON) -m pytest -m "gpu or kernels" --require-gpu
GPU_BENCH = $(GPU_PYTEST) --quiet --benchmark --benchmark-quiet $(if $(DATA),--data="$(DATA)") $(ARGS)
# Only the files with such tests are imported, so the other tests' packages need not be installed.
gpu_files = $(shell grep -lE "mark\.(gpu|kernels)" $(1)/test_*.py)
# Processes at once: one for each core, as long as each has 4 GB of memory.
JOBS ?= $(shell awk -v cores=$$(nproc) '/MemTotal/ { fit = int($$2 / 4e6) + 1; print fit < cores ? fit : cores }' /proc/meminfo)
RESULTS = bench/results

gpu-check: gpu-test
	$(MAKE) gpu-bench

gpu-test gpu-bench: SHELL = bash -o pipefail

gpu-test:
	mkdir -p $(RESULTS)
	MAKEFLAGS= OMP_NUM_THREADS=1 $(GPU_PYTEST) --verbose -n $(JOBS) --dist worksteal --full $(call gpu_files,tests) $(ARGS) \
		| tee $(RESULTS)/gpu-test.log

# Each case gets a process, so that they compile side by side. They are timed one at a time: see bench/sharing.py.
gpu-bench:
	mkdir -p $(RESULTS)
	$(GPU_BENCH) --collect-only $(call gpu_files,bench) | tee $(RESULTS)/gpu-cases.txt
	grep :: $(RESULTS)/gpu-cases.txt | xargs -d '\n' -n 1 -P $(JOBS) env $(GPU_BENCH)

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(BASE)/.installed: pyproject.toml
	test -x $(BASE)/bin/pip || $(BASE_PYTHON) -m venv $(BASE)
	$(BASE)/bin/pip install --quiet --editable ".[video]"
	touch $@

$(PYCUDA)/.installed: tests/standin/build_pycuda.sh
	$< $(PYTHON) $(PYCUDA)
	touch $@

# This machine's pip unpacks the large wheels, which is slow under qemu. The emulated pip then installs as a Jetson's
# owner does, and adds what depends on the Python version or the processor.
$(ARM)/.installed: $(VENV)/.installed tests/emulated_orin.py
	@command -v qemu-aarch64-static >/dev/null || { echo "This needs qemu. On Debian or Ubuntu: apt install qemu-user-static"; exit 1; }
	@command -v micromamba >/dev/null || { echo "This needs micromamba on the PATH. The Mamba project's manual says how to install it."; exit 1; }
	rm -rf $(ARM)
	micromamba create --quiet --yes --prefix $(abspath $(ARM)) --platform linux-aarch64 --channel conda-forge \
		python=3.10 pip libstdcxx sysroot_linux-aarch64=2.34
	$(BIN)/python tests/emulated_orin.py $(ARM)
	$(BUILD_WHEEL)
	$(ARM_PIP) "$$(echo $(ARM)/dist/*.whl)[video]"
	$(ARM)/bin/python-all-cores -m pip install --quiet --no-compile --root-user-action ignore \
		"$$(echo $(ARM)/dist/*.whl)[tensorrt,video]" "cuda-bindings>=12.8,<13"
	touch $@
