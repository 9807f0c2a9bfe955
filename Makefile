PYTHON ?= python3
WORKDIR ?= runs/quickstart
DATA ?= data
BIN := .venv/bin

.PHONY: run test test-slow lint bench bench-quickstart bench-grading bench-reading bench-pass-at-k

run: .venv/.run
	$(BIN)/rl4reason train --config=grpo_quickstart --workdir=$(WORKDIR)

test: .venv/.test
	$(BIN)/pytest --numprocesses=2 --dist=loadfile

test-slow: .venv/.test
	$(BIN)/pytest --numprocesses=2 -m slow

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.run .venv/peers/trl/.installed
	$(BIN)/python -m benchmarks.workload_w --trl_python=.venv/peers/trl/bin/python

bench-quickstart: .venv/.run
	$(BIN)/python -m benchmarks.quickstart

bench-grading: .venv/.run
	$(BIN)/python -m benchmarks.grading --data=$(DATA)
	$(BIN)/python -m benchmarks.fuzz

bench-reading: .venv/.run
	$(BIN)/python -m benchmarks.reading

bench-pass-at-k: run
	$(BIN)/python -m benchmarks.pass_at_k --trained=$(WORKDIR) --svamp=$(DATA)/math/svamp/SVAMP.json

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	  "rl4reason needs Python 3.11 or newer. Try: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/.run: setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/.test .venv/.lint: .venv/.%: setup.py | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[$*]'
	@touch $@ .venv/.run

.venv/peers/trl/.installed: | $(BIN)/python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet torch==2.13.0 trl==1.20.0
	@touch $@
