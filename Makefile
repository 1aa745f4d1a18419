MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
FLAGS ?=

# With PYTHON=python3, targets use that interpreter as it is and install nothing.
ifdef PYTHON
export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
RUNTIME := .venv/runtime-installed
DEV := .venv/dev-installed
endif
INSTALL := $(PYTHON) -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Named, so that a GPU host's Python does not need the clients that other tests import.
GPU_TESTS := tests/mesh/test_same_bits_on_gpu.py tests/mesh/test_recurrent_failover.py \
	tests/inference/test_invariance.py tests/inference/test_recurrent_cache.py \
	tests/inference/test_window_cache.py tests/inference/test_shared_prefixes.py \
	tests/inference/drafting \
	tests/inference/test_commands.py tests/inference/execution tests/inference/masks/test_step.py \
	tests/engine/test_updates.py tests/engine/test_pausing.py \
	tests/inference/test_processed_logprobs.py tests/inference/adapters \
	tests/inference/models tests/kernels tests/golden \
	tests/pooling/test_models.py tests/pooling/test_invariance.py

.PHONY: serve test lint test-slow test-gpu format stubs pins redis-server

serve: $(RUNTIME)
	$(PYTHON) -m replique serve $(MODEL) $(FLAGS)

# The tests start many processes, which would each compile the source where none may cache it.
test: lint redis-server
	$(PYTHON) -m compileall -q replique gateway grammar_service inference kernels proto
	$(PYTHON) -m pytest --numprocesses 2 --dist loadfile $(FLAGS)

lint: $(DEV)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c 'from importlinter.cli import lint_imports_command as run; run()'

test-slow: $(DEV) redis-server
	$(PYTHON) -m pytest -m 'slow and not gpu' --timeout 3600

test-gpu: $(DEV)
	$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("No CUDA device found.")'
	$(PYTHON) -m pytest $(GPU_TESTS) -m 'gpu and not slow' --numprocesses 8 --maxschedchunk 1 $(FLAGS)

format: $(DEV)
	$(PYTHON) -m ruff check --fix .
	$(PYTHON) -m ruff format .

stubs: $(DEV)
	$(PYTHON) -m replique.proto.generate

# torch brings the Triton and CUDA packages that suit it, so those are not pinned.
pins: $(DEV)
	$(PYTHON) -m pip freeze --exclude-editable | grep -viE '^(triton|nvidia-|cuda-)' \
		| sed 's/+.*//' > constraints.txt

.venv/runtime-installed: pyproject.toml constraints.txt
	test -x $(PYTHON) || python3 -m venv .venv
	@echo "Installing into .venv; the first time takes a few minutes."
	$(INSTALL) --editable .
	touch $@

# A CPU build of torch comes without Triton, which the tests use to compile the GPU kernels.
# The tests read trl's templates and clients and import no trainer, so they need few of its dependencies.
.venv/dev-installed: .venv/runtime-installed
	$(INSTALL) --editable '.[dev]'
	$(INSTALL) --no-deps trl
	$(PYTHON) -c 'import triton' 2>/dev/null || [ "$$(uname)" != Linux ] || $(INSTALL) triton==3.6.0
	touch $@

redis-server:
	@command -v redis-server >/dev/null || { echo "The tests need redis-server; installing it."; \
		as_root=$$([ "$$(id -u)" = 0 ] || echo sudo); \
		$$as_root apt-get update -qq && $$as_root apt-get install -y -qq redis-server; }
