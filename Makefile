# Each target does its own set-up, in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
INSTALL_TOOLS ?= $(BIN)/pip install --no-compile

# Tests start hundreds of processes, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo app test test-newest test-frameworks check reference chaos bench

demo: .venv/has-library
	$(BIN)/handoff-mq demo

app: .venv/has-library
	$(BIN)/pip install --quiet -c requirements-dev.txt -r workers/requirements.txt -e ".[pydantic-ai]"
	$(BIN)/python -m workers

# More processes than cores, because some tests spend their time waiting.
test: .venv/has-tools
	$(BIN)/python -m integration.servers
	$(BIN)/pytest -q --numprocesses 3 --dist worksteal -m "not exhaustive"

# The tests that need no server, on the newest Python. It comes from conda-forge. Left out are the
# slow ones of the manual, the packaging and the crash windows, which no Python changes.
SAME_ON_ANY_PYTHON := manual/test_manual manual/test_example_app test_install test_typing \
	$(addprefix shared/,records/test_crash_windows records/test_model worker/test_on_dead \
	store/test_released_agency store/test_released_samples console/test_console_truth)
test-newest: .venv-newest/has-tools
	.venv-newest/bin/python -m pytest -q --numprocesses 3 --dist worksteal -m "not exhaustive" tests \
		$(SAME_ON_ANY_PYTHON:%=--ignore tests/%.py)

# The agent frameworks' tests on their newest releases. Each pin becomes a floor, and each run upgrades.
test-frameworks: | .venv/has-tools
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-frameworks
	sed 's/==/>=/' requirements-dev.txt | $(BIN)/uv pip install --quiet --upgrade --python .venv-frameworks \
		--editable ".[langgraph,openai-agents,pydantic-ai]" --requirements -
	$(BIN)/uv pip freeze --quiet --python .venv-frameworks | grep -E '^(deepagents|lang|openai|pydantic-ai)'
	.venv-frameworks/bin/python -m pytest -q tests/frameworks

check: .venv/has-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/has-tools
	$(BIN)/python -m scripts.reference

CHAOS := $(BIN)/python -m integration.chaos
SHORT := --handoffs 30000 --faults 36 --seconds 60
SHORTER := --handoffs 12000 --faults 12 --seconds 30

chaos: .venv/has-tools
	$(BIN)/python -m integration.servers
	$(BIN)/pytest -q -m exhaustive
	$(CHAOS) postgres --handoffs 1015000 --faults 1000 --seed 5
	$(CHAOS) redis --handoffs 103000 --seed 2
	$(CHAOS) sqlite --handoffs 103000 --seed 4
	$(CHAOS) separate --handoffs 18000 --faults 42 --seconds 130
	$(CHAOS) cluster --handoffs 9000 --faults 3 --seconds 75
	$(CHAOS) postgres $(SHORT) --sabotage fencing
	$(CHAOS) postgres $(SHORT) --sabotage duplicates
	$(CHAOS) postgres $(SHORT) --sabotage confirms
	$(CHAOS) sqlite $(SHORTER) --sabotage waits
	$(CHAOS) sqlite $(SHORTER) --sabotage order

bench: .venv/has-tools .venv-peers/has-peers
	$(BIN)/python -m integration.servers
	$(BIN)/python -m benchmarks.compare --chart docs/performance.svg
	$(BIN)/python -m benchmarks.counts
	$(BIN)/python -m benchmarks.chains
	$(BIN)/python -m benchmarks.agents
	$(BIN)/python -m benchmarks.long_runs
	$(BIN)/python -m benchmarks.waiters
	$(BIN)/python -m benchmarks.waiting
	$(BIN)/python -m benchmarks.turns
	$(BIN)/python -m benchmarks.tokens
	$(BIN)/python -m benchmarks.codec
	$(BIN)/python -m benchmarks.state
	$(BIN)/python -m benchmarks.histories
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.migration

.venv-newest/has-tools: pyproject.toml requirements-dev.txt | .venv/has-tools
	$(CONDA) create -y -q -p ./.venv-newest --override-channels -c conda-forge "python=3.15.1=*_cp315" pip
	$(BIN)/uv pip install --quiet --python .venv-newest/bin/python -r requirements-dev.txt --editable .
	touch $@

.venv-peers/has-peers: benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet --requirement benchmarks/requirements.txt
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-library: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

.venv/has-tools: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(INSTALL_TOOLS) --quiet --requirement requirements-dev.txt --editable .
	touch $@ .venv/has-library
