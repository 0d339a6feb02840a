PYTHON ?= python3
MODEL ?= examples/smollm2

BIN := .venv/bin
INSTALLED := .venv/installed
JAR := engines/python/headrace/headrace.jar
JAR_SOURCES := $(shell find serving/src/main wlm/src/main) $(wildcard *.kts */*.kts gradle/*.toml)

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: setup run test test-all lint format bench clean

setup: $(INSTALLED) $(if $(filter 1,$(HEADRACE_SKIP_FRONTEND)),,$(JAR))

run: setup
	exec $(BIN)/headrace serve $(MODEL) $(ARGS)

test: lint
	gradle/run test
	$(BIN)/pytest $(ARGS)

# No backend needs a slow install, so this adds nothing to `test`.
test-all: test

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	gradle/run checkstyleMain checkstyleTest

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

bench: setup
	$(BIN)/python -m benchmarks.overhead $(ARGS)
	$(if $(PEER),$(BIN)/python -m benchmarks $(PEER) $(ARGS),@echo "To race llama.cpp too, set PEER: see docs/performance.md")

clean:
	rm -rf .venv .tools .gradle build serving/build wlm/build engines/python/build $(JAR)

$(INSTALLED): engines/python/pyproject.toml engines/python/setup.py
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable 'engines/python[dev]'
	touch $@

$(JAR): $(JAR_SOURCES)
	gradle/run frontendJar
	rm -f $@ # A new file, since a running server still reads the old one.
	cp serving/build/libs/headrace.jar $@
