PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow lint bench

demo: $(VENV)/has-examples
	$(BIN)/python examples/quickstart.py

test: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m "not slow" $(ARGS)

test-slow: $(VENV)/has-test
	$(BIN)/pytest -q -n auto --maxprocesses 4 -m slow $(ARGS)

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/has-bench
	$(BIN)/python benchmarks/speed.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the package with the extra of that name.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
