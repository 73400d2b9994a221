PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint gpu-check

demo: $(VENV)/.installed
	$(BIN)/reid-fast demo $(if $(DATA),--data "$(DATA)")

test: $(VENV)/.installed
	$(BIN)/pytest

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every GPU test and benchmark, with $(PYTHON) as it is: nothing is installed or downloaded.
gpu-check:
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest tests bench -m "gpu or kernels" --require-gpu --benchmark \
		$(if $(DATA),--data="$(DATA)") $(ARGS)

$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
