# Every target sets up what it needs in .venv, so a fresh machine needs only Python 3.11 or later and make.

PYTHON ?= python3
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
KERNEL_TESTS := $(wildcard tests/codegen tests/cpu)
VULKAN := $(CURDIR)/.venv/vulkan

.PHONY: demo test test-gpu test-platforms gpu lint fuzz bench bench-language bench-operators bench-cores bench-export

# make demo QUERY="how do I bake bread?"
demo: .venv/has-examples
	$(BIN)/python examples/search.py $(if $(QUERY),"$$QUERY")

# Bounds checks change the generated code, so the kernels are also tested as users get them.
test: .venv/has-test
	ONNXJIT_CHECKED=1 $(BIN)/pytest -q -n logical --dist worksteal
	ONNXJIT_CHECKED=0 $(BIN)/pytest -q -n logical --dist worksteal $(KERNEL_TESTS)

# With no GPU: WebGPU on Mesa's software driver, and CUDA C on the host. Needs Linux, micromamba and a C++ compiler.
test-gpu: .venv/has-test-gpu $(VULKAN)
	VK_ICD_FILENAMES="$$(echo $(VULKAN)/share/vulkan/icd.d/lvp_icd.*.json)" LD_LIBRARY_PATH=$(VULKAN)/lib \
		$(BIN)/pytest -q -n logical --dist worksteal tests/gpu

# On a machine with a GPU: the same tests on it, and then timings. Leave CUDA out with GPU_EXTRAS=webgpu.
GPU_EXTRAS ?= cuda,webgpu
gpu: .venv/has-test .venv/has-bench .venv/has-$(GPU_EXTRAS)
	ONNXJIT_TEST_HARDWARE=1 $(BIN)/pytest -q tests/gpu
	$(BIN)/python -m benchmarks.gpu $(ARGS)

$(VULKAN): | .venv/pyvenv.cfg
	micromamba create --yes --quiet --prefix $@ --channel conda-forge 'mesa-lavapipe>=26' libvulkan-loader

# Windows, Arm, other x86 processors and other Pythons, by emulation. Needs x86-64 Debian and micromamba.
test-platforms: .venv/has-test-platforms .venv/platforms/installed
	$(BIN)/pytest -q -n logical --dist loadgroup tests/platforms

.venv/platforms/installed: pyproject.toml $(addprefix tests/platforms/,install.sh requirements.txt) | .venv/has-test-platforms
	sh tests/platforms/install.sh

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make fuzz ARGS="--minutes 30 --seed 7"
fuzz: .venv/has-test
	PYTHONPATH=tests:tests/cpu $(BIN)/python -m fuzz $(ARGS)

# make bench ARGS="magika resnet50 --openvino"
bench: .venv/has-bench
	$(BIN)/python -m benchmarks.compare $(ARGS)

# make bench-language ARGS="smollm --contexts 64 2048"
bench-language: .venv/has-bench
	$(BIN)/python -m benchmarks.language $(ARGS)

# make bench-operators ARGS="Pool Resize --threads 4"
bench-operators: .venv/has-bench
	$(BIN)/python -m benchmarks.operators $(ARGS)

# make bench-cores ARGS="minilm-query resnet50 --cores 16 64"
bench-cores: .venv/has-bench
	$(BIN)/python -m benchmarks.cores $(ARGS)

bench-export: .venv/has-bench
	$(BIN)/python -m benchmarks.export $(ARGS)

.venv/pyvenv.cfg:
	$(PYTHON) -m venv .venv

# pip byte-compiles every package but an editable one, which Python may then compile again at each start.
.venv/has-%: pyproject.toml | .venv/pyvenv.cfg
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	$(BIN)/python -m compileall -q src
	@touch $@
