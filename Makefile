PYTHON ?= python3
BIN := .venv/bin
CONFIGURATIONS := tf_keras tensorflow jax torch
COMPILING := jax tensorflow

# How each configuration is chosen. Both variables are set, whatever the caller's shell holds.
tensorflow := KERAS_BACKEND=tensorflow TF_USE_LEGACY_KERAS=0
tf_keras := KERAS_BACKEND=tensorflow TF_USE_LEGACY_KERAS=1
jax := KERAS_BACKEND=jax TF_USE_LEGACY_KERAS=0
torch := KERAS_BACKEND=torch TF_USE_LEGACY_KERAS=0
export TF_CPP_MIN_LOG_LEVEL ?= 2
CORE := $(addprefix tests/,frameworks guarding reading models losses metrics ctc differential test_contract.py test_released_files.py)

# A GPU machine has its own builds of the frameworks, so these two targets install nothing.
GPU_BACKEND ?= jax
# On a CPU, torch trains convolutions several times as fast as JAX does.
PRETRAINED_BACKEND ?= torch

.PHONY: setup demo test quick soak lint docs test-pretrained test-gpu-compile launches test-gpu bench bench-gpu

setup: .venv/installed

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: setup
	$(tensorflow) $(BIN)/python examples/quickstart.py

# The longest come first, so that both of two cores stay busy to the end.
test: $(if $(PYTEST),,setup)
	$(MAKE) --jobs=2 --keep-going --output-sync --no-print-directory $(CONFIGURATIONS:%=test-%)

$(CONFIGURATIONS:%=test-%): test-%: $(if $(PYTEST),,setup)
	$($*) $(or $(PYTEST),$(BIN)/python -m pytest) -q -p no:cacheprovider $(TESTS)

quick: setup
	$(torch) $(BIN)/python -m pytest -q -x -m "not needs_tensorflow and not slow" $(or $(TESTS),$(CORE))

# For example: make soak SOAK="--count 500 --first 10000 --only jax --applications"
soak: setup
	$(BIN)/python -m tests.differential.soak $(SOAK)

.venv/pretrained: .venv/installed
	$(BIN)/pip install --quiet --editable ".[pretrained]"
	touch $@

# It downloads models from Hugging Face, and reads the Debian packages dataset-fashion-mnist,
# asterisk-core-sounds-en and asterisk-core-sounds-en-wav.
test-pretrained: .venv/pretrained
	$($(PRETRAINED_BACKEND)) $(BIN)/python -m pytest -q -p no:cacheprovider tests/pretrained

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# It also writes docs/reference/codes.md. `.venv/bin/mkdocs serve` shows the site in a browser.
docs: setup
	NO_MKDOCS_2_WARNING=1 PATH=$(BIN):$$PATH mkdocs build --strict

# XLA's compiler for GPUs, which needs none. The plugin's version must be that of jaxlib.
build/cuda: .venv/installed
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	$(BIN)/pip install --quiet --upgrade --no-deps --target $@ \
		jax-cuda12-plugin==$$version jax-cuda12-pjrt==$$version nvidia-cuda-nvcc-cu12
	touch $@

test-gpu-compile:
	$(MAKE) --jobs=2 --keep-going --output-sync --no-print-directory $(COMPILING:%=gpu-compile-%)

$(COMPILING:%=gpu-compile-%): gpu-compile-%: build/cuda
	$($*) PYTHONPATH=build/cuda $(BIN)/python -m pytest -q -p no:cacheprovider \
		-p benchmarks.gpu_compiler tests/gpu_compile

launches: build/cuda
	$(jax) PYTHONPATH=build/cuda $(BIN)/python -m benchmarks.launches

test-gpu:
	$($(GPU_BACKEND)) $(PYTHON) -m pytest -q --gpu -m "not needs_tensorflow"
	$($(GPU_BACKEND)) SAFELAYERS_DEFAULT_PRECISION=1 $(PYTHON) -m pytest -q --gpu \
		-m "not needs_tensorflow" tests/checks/test_check_programs.py tests/test_default_precision.py

bench: setup
	for topic in fit first_step minimize crossentropy linear metrics ctc second_order images check; do for backend in tensorflow jax; do \
		echo "## $$topic on $$backend"; \
		KERAS_BACKEND=$$backend $(BIN)/python -m benchmarks.$$topic || exit; \
	done; done
	for topic in fit first_step metrics ctc second_order check; do \
		echo "## $$topic on torch"; $(torch) $(BIN)/python -m benchmarks.$$topic || exit; \
	done
	echo "## long_audio"; $(jax) $(BIN)/python -m benchmarks.long_audio
	echo "## data"; $(tensorflow) $(BIN)/python -m benchmarks.data

bench-gpu:
	for topic in fit minimize crossentropy linear metrics ctc; do \
		echo "## $$topic"; $($(GPU_BACKEND)) $(PYTHON) -m benchmarks.$$topic || exit; \
	done
