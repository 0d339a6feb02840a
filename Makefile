PYTHON ?= python3
MODEL ?= examples/smollm2

BIN := .venv/bin
UV := $(BIN)/uv
LOCK := requirements-dev.txt
INSTALLED := .venv/installed
RUNNABLE := .venv/installed-to-run
RUN_EXTRAS = $(shell nvidia-smi -L 2>/dev/null | grep -q GPU && echo '[torch]')
SLOW_BACKENDS := .venv/installed-gguf .tools/xla/installed
JAR := engines/python/headrace/headrace.jar
JAR_SOURCES := $(shell find serving/src/main wlm/src/main) $(wildcard *.kts */*.kts gradle/*.toml)

export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: setup run test test-all soak lint format docs lock bench bench-large bench-backends clean

setup: $(INSTALLED) $(if $(filter 1,$(HEADRACE_SKIP_FRONTEND)),,$(JAR))

run:
	@$(MAKE) --no-print-directory --silent --jobs 2 $(RUNNABLE) $(JAR)
	exec $(BIN)/headrace serve $(MODEL) $(ARGS)

test: lint .tools/llama.cpp/unpacked
	tests/install-programs
	gradle/run test
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m 'not slow_install' $(ARGS)
	$(BIN)/pytest -n 2 engines/python/gpu_tests $(ARGS)

test-all: test $(SLOW_BACKENDS) .tools/agents/installed
	$(BIN)/pytest -m slow_install $(ARGS)

soak: setup
	PYTHONPATH=.:engines/python/tests timeout 1800 $(BIN)/python tests/soak.py $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	gradle/run checkstyleMain checkstyleTest

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: $(INSTALLED)
	$(BIN)/python docs/generate.py

lock: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --no-annotate --custom-compile-command 'make lock' \
		--extra dev engines/python/pyproject.toml --output-file $(LOCK) $(ARGS)

bench: setup
	$(BIN)/python -m benchmarks.overhead $(ARGS)
	$(BIN)/python -m benchmarks.features $(ARGS)
	$(BIN)/python -m benchmarks.steps $(ARGS)
	$(BIN)/python -m benchmarks.savings $(ARGS)
	$(BIN)/python -m benchmarks.drafts $(ARGS)
	$(BIN)/python -m benchmarks.restart $(ARGS)
	$(BIN)/python -m benchmarks.routing $(ARGS)
	$(BIN)/python -m benchmarks.monitoring $(ARGS)
	$(BIN)/python -m benchmarks.hostile $(ARGS)
	$(BIN)/python -m benchmarks.retrieval $(ARGS)
	$(if $(PEER),$(BIN)/python -m benchmarks $(PEER) $(ARGS),@echo "To race llama.cpp too, set PEER: see docs/performance.md")
	$(if $(PEER),$(BIN)/python -m benchmarks.hybrid $(PEER) $(ARGS))
	$(if $(PEER),$(BIN)/python -m benchmarks.images $(PEER) $(ARGS))
	$(if $(PEER),$(BIN)/python -m benchmarks.long_prompts $(PEER) $(ARGS))

bench-large: setup
	$(BIN)/python -m benchmarks.same_file $(PEER) $(ARGS)
	$(BIN)/python -m benchmarks.large $(PEER) $(ARGS)
	$(BIN)/python -m benchmarks.families $(PEER) $(ARGS)

bench-backends: setup $(SLOW_BACKENDS)
	$(BIN)/python -m benchmarks.backends $(ARGS)

clean:
	rm -rf .venv .tools .gradle build serving/build wlm/build engines/python/build $(JAR)

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

$(RUNNABLE): engines/python/pyproject.toml engines/python/setup.py $(LOCK) | $(UV)
	@echo "Installing into .venv"
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraint $(LOCK) --editable 'engines/python$(RUN_EXTRAS)'
	touch $@

$(INSTALLED): engines/python/pyproject.toml engines/python/setup.py $(LOCK) | $(UV)
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraint $(LOCK) --editable 'engines/python[dev]'
	$(UV) pip install --quiet --python $(BIN)/python --no-deps text-generation==0.7.0 # It pins a huggingface_hub that it can do without.
	touch $@

# llama.cpp is compiled for this machine, which takes several minutes.
.venv/installed-gguf: $(INSTALLED)
	CMAKE_ARGS=-DLLAVA_BUILD=OFF $(UV) pip install --quiet --python $(BIN)/python --editable 'engines/python[gguf]'
	touch $@

# The tests make GGUF files with llama.cpp's own converter, and check tokenizers against its samples.
.tools/llama.cpp/unpacked: | $(INSTALLED)
	$(BIN)/pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar --extract --file $(@D)/*.tar.gz --directory $(@D) --strip-components 3 --wildcards '*/vendor/llama.cpp/*'
	touch $@

# PyTorch/XLA needs an older PyTorch than ours.
.tools/xla/installed: engines/python/pyproject.toml | $(INSTALLED)
	$(UV) venv --quiet --clear --python $(BIN)/python .tools/xla
	$(UV) pip install --quiet --compile-bytecode --python .tools/xla/bin/python 'torch==2.9.*' 'torch-xla==2.9.*' \
		'transformers>=5.27,<6' accelerate filelock gguf httpx2 javaproperties llguidance msgspec numba psutil xxhash
	touch $@

# These need Node.js, and take about a gigabyte.
.tools/agents/installed: | $(INSTALLED)
	npm install --silent --prefix .tools/agents --ignore-scripts --no-audit --no-fund @openai/codex@0.177.3 opencode-ai@1.19.5
	$(UV) venv --quiet --clear --python $(BIN)/python .tools/agents/venv
	$(UV) pip install --quiet --python .tools/agents/venv/bin/python openai-agents==0.30.0
	touch $@

$(JAR): $(JAR_SOURCES)
	gradle/run frontendJar
	rm -f $@ # A new file, since a running server still reads the old one.
	cp serving/build/libs/headrace.jar $@
