# Each target installs what it needs with uv, into virtual environments in this directory.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.venv-uv/bin/uv)

# $(call install,ENVIRONMENT,ARGUMENTS). The torch backend "auto" selects the build for this machine's GPU driver, or
# the small CPU build. It needs PyTorch's own index; behind a mirror without it, the default build is installed.
install = $(UV) pip install --quiet --python $(1) --torch-backend auto $(2) 2>/dev/null \
	|| $(UV) pip install --quiet --python $(1) $(2)

.PHONY: run test gpu lint docs benchmark benchmark-calls benchmark-sweeps benchmark-circuits benchmark-held-out benchmark-unpacked findings

run: .venv/installed
	.venv/bin/mechprobe run $(ARGS)

test: .venv/dev .venv-lens3/installed
	.venv-lens3/bin/pytest tests/engine/test_lens3.py
	OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)
	MECHPROBE_TEST_CARD=pretend OMP_NUM_THREADS=1 .venv/bin/pytest --numprocesses 2 tests/devices

# GPU_PYTHON may name any environment that has mechprobe's dependencies, pytest and hypothesis. Nothing is then installed.
GPU_PYTHON ?= .venv/bin/python
gpu: $(if $(filter .venv/%,$(GPU_PYTHON)),.venv/dev)
	HF_HUB_OFFLINE=1 PYTHONPATH=.:$$PYTHONPATH $(GPU_PYTHON) -m pytest tests/devices tests/engine/test_architectures.py tests/engine/test_split.py; status=$$?; \
	HF_HUB_OFFLINE=1 PYTHONPATH=.:$$PYTHONPATH $(GPU_PYTHON) benchmarks/gpu.py $(ARGS) && exit $$status

lint: .venv/dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports --no-cache

docs: .venv/dev
	.venv/bin/zensical build --strict --clean

benchmark: .venv/dev
	.venv/bin/python benchmarks/run.py $(ARGS)

benchmark-calls: .venv/dev
	.venv/bin/python benchmarks/calls.py $(ARGS)

benchmark-sweeps: .venv/dev
	.venv/bin/python benchmarks/sweeps.py $(ARGS)

benchmark-circuits: .venv/dev
	.venv/bin/python benchmarks/circuits.py $(ARGS)

benchmark-held-out: .venv/dev
	.venv/bin/python benchmarks/held_out.py $(ARGS)

benchmark-unpacked: .venv-lens3/installed
	.venv-lens3/bin/python benchmarks/unpacked.py

findings: .venv/dev
	.venv/bin/python findings/run.py HuggingFaceTB/SmolLM3-3B runs/findings/SmolLM3-3B
	.venv/bin/python findings/run.py ibm-granite/granite-3.3-2b-instruct "runs/findings/Granite 3.3 2B"
	.venv/bin/python findings/publish.py runs/findings

.venv-uv/bin/uv:
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet uv

.venv/installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear $(@D)
	@echo "Installing mechprobe into $(@D)"
	@$(call install,$(@D),--compile-bytecode --editable .)
	touch $@

.venv/dev: .venv/installed
	@$(call install,$(@D),--compile-bytecode --editable . --requirements pyproject.toml --all-extras --group dev)
	$(UV) pip install --quiet --compile-bytecode --python $(@D) --no-deps --group tokenizer-files
	touch $@

.venv-lens3/installed: pyproject.toml .python-version | $(UV)
	$(UV) venv --quiet --clear $(@D)
	@$(call install,$(@D),--editable . --group lens3)
	touch $@
