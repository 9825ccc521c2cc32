# Every target sets up what it needs in .venv, so a fresh machine needs only Python 3.11 or later and make.

PYTHON ?= python3
BIN := .venv/bin
KERNEL_TESTS := $(wildcard tests/codegen tests/cpu)

.PHONY: demo test lint fuzz bench

# make demo QUERY="how do I bake bread?"
demo: .venv/has-examples
	$(BIN)/python examples/search.py $(if $(QUERY),"$$QUERY")

# Bounds checks change the generated code, so the kernels are also tested as users get them.
test: .venv/has-test
	ONNXJIT_CHECKED=1 $(BIN)/pytest -q -n logical --dist worksteal
	ONNXJIT_CHECKED=0 $(BIN)/pytest -q -n logical --dist worksteal $(KERNEL_TESTS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make fuzz ARGS="--minutes 30 --seed 7"
fuzz: .venv/has-test
	PYTHONPATH=tests $(BIN)/python -m fuzz $(ARGS)

# make bench ARGS="magika resnet50 --openvino"
bench: .venv/has-bench
	$(BIN)/python -m benchmarks.compare $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	@touch $@
