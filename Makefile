PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Each file of tests stays in one process, so that it compiles its policies once.
PYTEST = $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-full lint

demo: $(VENV)/.runs
	out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && \
	$(BIN)/hookrl train simple_q CartPole-v1 --steps 100000 --seed 0 --out "$$out/run" && \
	$(BIN)/hookrl eval "$$out/run" --episodes 20

test: $(VENV)/.develops
	$(PYTEST) -m "not slow"

test-full: $(VENV)/.develops
	$(PYTEST)

# mypy cannot follow the mapping of folders to packages, so it reads a tree of links.
lint: $(VENV)/.develops
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf build/typed && mkdir -p build/typed/hookrl
	ln -s $(CURDIR)/api/* $(CURDIR)/core $(CURDIR)/plugins $(CURDIR)/registry build/typed/hookrl
	MYPYPATH=build/typed $(BIN)/mypy -p hookrl

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.develops: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ $(VENV)/.runs
