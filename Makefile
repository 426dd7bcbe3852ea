PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
OLDEST ?= .venv-oldest

.PHONY: install demo test soak oldest lint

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

# Installs every dependency at its lower bound in pyproject.toml, and trains, resumes and scores with those.
oldest:
	$(PYTHON) -m venv $(OLDEST)
	sed -n '/^dependencies/,/^]/s/^ *"\([a-z0-9-]*\)[^>]*>=\([0-9.]*\).*/\1==\2/p' pyproject.toml >$(OLDEST)/oldest.txt
	$(OLDEST)/bin/pip install --quiet uv
	$(OLDEST)/bin/uv pip install --quiet --python $(OLDEST) --constraint $(OLDEST)/oldest.txt --editable '.[dev]'
	$(WRAPPER) $(OLDEST)/bin/pytest $(addprefix tests/test_,$(addsuffix .py,released resuming outputs ray serving))

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
