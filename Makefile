# Every target sets up what it needs in $(VENV). PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-slow test-lowest goldens lint bench conformance fuzz

demo: $(VENV)/.has-package
	$(BIN)/ipusim demo

test: $(VENV)/.has-test
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

test-slow: $(VENV)/.has-test $(VENV)/.has-bench
	$(BIN)/python -m pytest -q -m slow

# Installs each "name>=version" of pyproject.toml at just that version, in a venv of its own.
test-lowest: $(VENV)-lowest/bin/pip
	sed -n '/^dependencies/,/^test/s/.*"\(.*\)>=\(.*\)".*/\1==\2/p' pyproject.toml >$(VENV)-lowest/pins.txt
	$(VENV)-lowest/bin/pip install -q -r $(VENV)-lowest/pins.txt -e ".[test]"
	$(VENV)-lowest/bin/python -m pytest -q $(or $(ONLY),-n 2 --dist worksteal)

# Intent-to-add makes new files show in the difference.
goldens: $(VENV)/.has-test
	$(BIN)/python -m tests.golden.rewrite
	git add --intent-to-add tests/golden/expected
	git --no-pager diff HEAD -- tests/golden/expected tests/golden/versions.txt
	git --no-pager diff HEAD --stat -- tests/golden/expected tests/golden/versions.txt

fuzz: $(VENV)/.has-test
	IPUSIM_FUZZ_SCALE=25 $(BIN)/python -m pytest -q -n 2 --dist worksteal -m "slow or not slow" -k fuzz $(ONLY)

lint: $(VENV)/.has-lint $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ONLY)

conformance: $(VENV)/.has-test
	$(BIN)/python -m benchmarks.conformance

$(BIN)/pip $(VENV)-lowest/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ipusim needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(@:/bin/pip=)

$(VENV)/.has-package: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/.has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	@touch $@
