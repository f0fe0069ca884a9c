PYTHON ?= python3
BIN := .venv/bin
# Few installed modules are ever imported, so each is compiled to bytecode at its first import, not by pip.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-ci test-extended test-lowest lint format docs notebooks reproduce reproduce-tables bench gpu-check gpu-check-tests gpu-check-bench gpu-report

demo: .venv/installed
	$(BIN)/mti demo

test: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m 'not slow' $(ARGS)

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'slow and not extended' $(ARGS)

# Both of the above in one session, where slow tests reuse the programs that quick tests compile.
test-ci: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m 'not extended' $(ARGS)

test-extended: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m extended $(ARGS)
	MTI_FULL_CONTRACT=1 $(BIN)/pytest -n 2 --dist worksteal tests/integration/test_family_contract.py $(ARGS)

# A separate environment has each direct dependency at the lower bound that pyproject.toml states.
LOWEST_VENV ?= .venv/lowest

test-lowest: .venv/installed-dev
	$(BIN)/python -m venv --clear $(LOWEST_VENV)
	$(BIN)/uv pip compile --quiet --python $(LOWEST_VENV)/bin/python --resolution lowest-direct \
		--output-file $(LOWEST_VENV)/constraints.txt pyproject.toml
	$(LOWEST_VENV)/bin/python -m pip install --quiet --no-compile --constraint $(LOWEST_VENV)/constraints.txt \
		--editable '.[dev]'
	$(LOWEST_VENV)/bin/pytest -m 'not slow and not real' $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/installed-dev
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

docs: .venv/installed-dev
	$(BIN)/mkdocs build --quiet

notebooks: .venv/installed-dev
	$(BIN)/jupyter execute --inplace --NbClientApp.log_level=WARN --NotebookClient.record_timing=False notebooks/*.ipynb

REPRODUCE = $(BIN)/python -m reproduce $(if $(DATA_DIR),--data-dir "$(DATA_DIR)") \
	$(if $(RESULTS),--results "$(RESULTS)") $(ONLY)

# Runs the experiments that have no finished run, and writes the tables of the docs from the runs.
reproduce: .venv/installed
	$(REPRODUCE)

reproduce-tables: .venv/installed
	$(REPRODUCE) --no-run

bench: .venv/installed-dev
	$(BIN)/python -m benchmarks.run $(ARGS)

# Installs nothing. Uses PYTHON if it is given, then .venv if it exists, then python3.
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))
GPU_ENVIRONMENT := PYTHONPATH="$(CURDIR):$(CURDIR)/models$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONUNBUFFERED=1 \
	HF_HUB_OFFLINE=1 XLA_PYTHON_CLIENT_PREALLOCATE=false
PART ?= tests bench
WORKERS ?= 8

gpu-check:
	@$(MAKE) --no-print-directory --keep-going --jobs=1 $(addprefix gpu-check-,$(PART))

# JAX_PLATFORMS makes a missing GPU an error, where JAX would fall back to the CPU. SIGINT keeps pytest's summary.
gpu-check-tests:
	$(GPU_ENVIRONMENT) JAX_PLATFORMS=$${JAX_PLATFORMS:-cuda,cpu} timeout --signal=INT --kill-after=15 515 \
		$(GPU_PYTHON) -m pytest -m device -n $(WORKERS) --dist worksteal --tb=short --durations=10 \
		--continue-on-collection-errors $$(grep -rl 'mark\.device' tests --include='test_*.py') $(TEST_ARGS)

gpu-check-bench:
	$(GPU_ENVIRONMENT) $(GPU_PYTHON) -m benchmarks.run $(if $(REHEARSE),--rehearse,--device cuda) $(ARGS)

# The CUDA plugin is installed outside the environment, where every other use of JAX would try to load it.
# It must have jaxlib's version. The compiler needs ptxas and libdevice, which come from PyPI if they are absent.
CUDA_PACKAGES = .gpu-report/$(shell $(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)')

gpu-report: .venv/installed-dev
	@$(MAKE) --silent $(CUDA_PACKAGES)/installed
	@PYTHONPATH="$(CURDIR)/$(CUDA_PACKAGES)" PATH="$$PATH:$(CURDIR)/$(CUDA_PACKAGES)/nvidia/cu13/bin" \
		JAX_PLATFORMS=cpu HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.gpu_report $(ARGS)

.gpu-report/%/installed:
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) jax-cuda13-plugin==$* \
		jax-cuda13-pjrt==$* $(if $(shell command -v ptxas),,'nvidia-cuda-nvcc==13.0.*' 'nvidia-nvvm==13.0.*')
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable '.[dev]'
	touch $@ .venv/installed
