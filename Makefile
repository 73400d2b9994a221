PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# What a drone installs, which has no torch. JetPack 6 has Python 3.10, so use that where it exists.
BASE = .venv-runtime
BASE_PYTHON ?= $(shell PYENV_VERSION=3.10 python3.10 -c 'import sys; print(sys.executable)' 2>/dev/null || echo $(PYTHON))

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/.installed
	$(BIN)/reid-fast demo $(if $(DATA),--data "$(DATA)")

# One thread makes the seeded training in the tests come out the same on any number of cores.
test: $(VENV)/.installed $(BASE)/.installed
	OMP_NUM_THREADS=1 REID_BASE_ENV=$(BASE) $(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# TrackEval asks for an OpenCV that would overwrite ours, and needs neither that nor its other pins here.
bench: $(VENV)/.installed
	$(BIN)/pip install --quiet --no-deps trackeval pycocotools tabulate
	$(BIN)/pytest bench --benchmark $(ARGS)

# Every GPU test and benchmark, with $(PYTHON) as it is: nothing is installed or downloaded.
gpu-check:
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest tests bench -m "gpu or kernels" --require-gpu --benchmark \
		$(if $(DATA),--data="$(DATA)") $(ARGS)

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(BASE)/.installed: pyproject.toml
	test -x $(BASE)/bin/pip || $(BASE_PYTHON) -m venv $(BASE)
	$(BASE)/bin/pip install --quiet --editable ".[video]"
	touch $@
