PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
TORCH := 2.16.0
OLDEST ?= .venv-oldest
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: install quickstart test test-gpu install-oldest test-oldest lint format

install: $(VENV)/.installed

# On Linux, pip's default torch brings gigabytes of CUDA. With no NVIDIA GPU, take the CPU build: from pip's own
# sources if they have it, or else from PyTorch's index. If both fail, the last line installs the default build.
$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	@if [ "$$(uname)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then \
		echo "No NVIDIA GPU found: installing the CPU build of torch $(TORCH)."; \
		$(BIN)/pip install --quiet "torch==$(TORCH)+cpu" 2>/dev/null \
		|| $(BIN)/pip install --quiet --retries 1 --index-url $(TORCH_CPU_INDEX) "torch==$(TORCH)" \
		|| echo "The CPU build is not available, so the default build follows."; \
	fi
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

# The launcher warns of each of these that is left out. With `no`, the package takes bf16 where the hardware has it.
quickstart: install
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		scripts/train.py quickstart

# The test models are too small to keep several threads busy, so each core takes files of its own.
test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

test-gpu: install
	HF_NULLSPACE_TEST_GPU=1 $(BIN)/pytest tests/gpu

install-oldest: $(OLDEST)/.installed

# Every dependency at its lower bound. This environment also has timm, whose torchvision needs PyPI's build of torch.
$(OLDEST)/.installed: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(PYTHON) -c 'import tomllib; p = tomllib.load(open("pyproject.toml", "rb"))["project"]; e = p["optional-dependencies"]; \
		print(*p["dependencies"], *e["timm"], *e.get("onnx", []), sep="\n")' | sed 's/>=/==/' > $(OLDEST)/lowest.txt
	$(OLDEST)/bin/pip install --quiet --no-compile --requirement $(OLDEST)/lowest.txt torchvision==0.26.0 pytest pytest-xdist
	$(OLDEST)/bin/pip install --quiet --no-deps --editable .
	touch $@

# A cross-section of the suite: each library's seams, and not each method again.
test-oldest: install-oldest
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest --numprocesses 2 --dist loadfile -k "not two_processes" $$(cat tests/oldest.txt)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
