PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: install demo test soak lint

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/embedforest demo

test: install
	$(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -m "not soak"

soak: install
	$(BIN)/pytest -m soak
	$(BIN)/pytest soak --verbose --durations=0 --timeout=1800

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
