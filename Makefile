PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
BIN := .venv/bin

.PHONY: demo test lint platforms minimums benchmark

demo: .venv/installed
	$(BIN)/edgeproof demo

test: .venv/installed
	OMP_NUM_THREADS=1 ORT_INTRA_OP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

platforms: .venv/installed build/platforms/installed
	OMP_NUM_THREADS=1 ORT_INTRA_OP_NUM_THREADS=1 $(BIN)/pytest tests/platforms

minimums:
	tests/platforms/minimums.sh $(OLDEST_PYTHON) build/minimums

benchmark: .venv/installed
	$(BIN)/pip install --quiet --requirement benchmarks/requirements.txt
	$(BIN)/python benchmarks/speed.py
	$(BIN)/python benchmarks/serving.py

.venv/installed: pyproject.toml requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
		"The pinned versions need Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements-dev.txt
	$(BIN)/pip install --quiet --no-build-isolation --editable '.[train,cpu]'
	touch $@

build/platforms/installed: tests/platforms/install.sh pyproject.toml requirements-dev.txt | .venv/installed
	tests/platforms/install.sh $(BIN)/python $(@D)
	touch $@
