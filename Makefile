PYTHON ?= python3
SOAK_MINUTES ?= 30
VENV := .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -q -n 2 --dist worksteal
# What depends on the instruction set runs again on each narrower one that this processor has.
KERNEL_TESTS := tests/ir tests/primitives tests/sorting tests/segments tests/random/test_bits.py \
	tests/indexing/gather/test_kernels.py tests/indexing/test_segments.py \
	$(addprefix tests/conformance/test_,cases.py elementwise.py reductions.py)
NARROWER := from stook.runtime.cpu.targets import runnable_isas; print(*runnable_isas()[1:])

.PHONY: demo test soak lint docs format bench develop

demo: $(VENV)/demo.stamp
	$(BIN)/python examples/demo.py

test: develop
	@$(BIN)/python -m tests.devices
	$(PYTEST)
	@for isa in $$($(BIN)/python -c '$(NARROWER)'); do \
		echo STOOK_CPU=$$isa; STOOK_CPU=$$isa STOOK_TEST_DEVICES=cpu $(PYTEST) $(KERNEL_TESTS) || exit; \
	done

# The seeded tests again and again, each time with a new seed, until SOAK_MINUTES have passed.
soak: develop
	@end=$$(($$(date +%s) + 60 * $(SOAK_MINUTES))); while [ $$(date +%s) -lt $$end ]; do \
		seed=$$(date +%s); echo STOOK_TEST_SEED=$$seed; \
		STOOK_TEST_SEED=$$seed $(PYTEST) -m seeded || exit; \
	done

lint: develop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: develop
	PATH="$(abspath $(BIN)):$$PATH" mkdocs build  # it formats signatures with ruff

format: develop
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

bench: develop
	$(BIN)/stook bench

develop: $(VENV)/develop.stamp

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[sparse]' threadpoolctl
	touch $@

$(VENV)/develop.stamp: pyproject.toml requirements-dev.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --requirement requirements-dev.txt --editable .
	touch $@
