# Each target does its own set-up, in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test check

demo: .venv/has-library
	$(BIN)/handoff-mq demo

# More processes than cores, because most tests spend their time waiting on a server.
test: .venv/has-tools
	$(BIN)/python -m integration.servers
	$(BIN)/python -m compileall -q handoff_mq
	$(BIN)/pytest -q --numprocesses 4 --dist worksteal

check: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-library: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

.venv/has-tools: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/pip install --quiet --requirement requirements-dev.txt --editable .
	touch $@ .venv/has-library
