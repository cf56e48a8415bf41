PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Each file of tests stays in one process, so that it compiles its policies once.
PYTEST = $(BIN)/python -m pytest -n 2 --dist loadfile

.PHONY: demo test test-full test-gpu test-subset coverage lint docs reference build/typed

demo: $(VENV)/.runs
	out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && \
	$(BIN)/hookrl train simple_q CartPole-v1 --steps 100000 --seed 0 --out "$$out/run" && \
	$(BIN)/hookrl eval "$$out/run" --episodes 20

test: $(VENV)/.develops
	$(PYTEST) -m "not slow"

# In parts, as TensorFlow keeps some memory for each policy until its process ends.
test-full: $(VENV)/.develops
	$(PYTEST) --ignore=tests/core --ignore=tests/plugins --ignore=tests/docs
	$(PYTEST) tests/docs --dist load
	$(PYTEST) tests/core/[a-o]*
	$(PYTEST) tests/core/[p-q]*
	$(PYTEST) tests/core/[r-z]*
	$(PYTEST) tests/plugins/test_every_space.py --dist load
	$(PYTEST) tests/plugins --ignore=tests/plugins/test_every_space.py --ignore-glob='*/test_[f-z]*'
	$(PYTEST) tests/plugins/test_[f-z]*

test-gpu: $(VENV)/.develops
	$(BIN)/python -m pip install -q 'tensorflow[and-cuda]'
	$(BIN)/python benchmarks/speed/devices.py
	$(BIN)/python -m pytest tests/gpu

# A few minutes' worth that needs no extra, for trying another version of Python.
test-subset: $(VENV)/.runs
	$(BIN)/python -m pip install -q pytest pytest-xdist hypothesis
	$(PYTEST) -m "not slow" tests/core/hooks tests/registry tests/test_stored.py \
		tests/core/envs/test_ownership.py tests/core/runs/test_train.py \
		tests/core/xla

coverage: $(VENV)/.develops
	$(PYTEST) -m "not slow" --cov

lint: $(VENV)/.develops build/typed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	MYPYPATH=build/typed $(BIN)/mypy -p hookrl

docs: $(VENV)/.develops
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

reference: $(VENV)/.develops
	$(BIN)/python docs/generate.py

# mypy cannot follow the mapping of folders to packages, so it reads links.
build/typed:
	rm -rf $@ && mkdir -p $@/hookrl
	ln -s $(CURDIR)/api/* $(CURDIR)/core $(CURDIR)/plugins $(CURDIR)/registry $@/hookrl

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.runs: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.develops: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e '.[dev]'
	touch $@ $(VENV)/.runs
