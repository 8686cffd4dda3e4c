# Each target creates or updates .venv when necessary. `make help` lists the targets.

# onnxruntime has no build for Python 3.15 yet, so the version in .python-version takes precedence over python3.
PINNED_PYTHON := python$(shell cat .python-version)
PYTHON ?= $(if $(shell $(PINNED_PYTHON) --version 2>/dev/null),$(PINNED_PYTHON),python3)
UV ?= uv
BIN := .venv/bin
INSTALL_STAMP := .venv/.ready

PROFILE :=
SEEDS :=
OVERRIDES :=
PLAN :=
ONLY :=
TIMINGS :=
WORKERS := 2
export OVERRIDES

# Notebooks use the kernel in .venv, even if another kernel is named python3.
export PATH := $(CURDIR)/$(BIN):$(PATH)
export JUPYTER_PATH := $(CURDIR)/.venv/share/jupyter

PARAMETERS = $(if $(PROFILE),-p profile '$(PROFILE)') $(if $(SEEDS),-y 'seeds: $(SEEDS)') \
	$(if $(OVERRIDES),-y "overrides: $$OVERRIDES")
SELECTION = $(if $(ONLY),-p only '$(ONLY)') $(if $(PLAN),-p plan '$(PLAN)')
# stdin is /dev/null because papermill reads the notebook from stdin if it is a pipe.
run_notebook = mkdir -p reports && $(BIN)/papermill nbs/run_$(1).ipynb reports/$(1).ipynb \
	--engine vgosl --no-progress-bar --log-level ERROR $(PARAMETERS) $(2) </dev/null
# The test models are too small to gain from intra-op threads, so each worker process uses one.
PYTEST = OMP_NUM_THREADS=1 MKL_NUM_THREADS=1 $(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal

.PHONY: help setup lock table4 reports records tables test test-quick lab docs quarto

help:
	@echo "make setup       install the versions in requirements.lock into .venv"
	@echo "make table4      train VGOSL's ablation and write reports/<profile>/table4.*"
	@echo "make reports     write every table and figure"
	@echo "make records     train the runs of the real-data tables, and export them to reports/records"
	@echo "make tables      rewrite the real-data tables from reports/records; TIMINGS=True times the models first"
	@echo "make test        run ruff, mypy, the export check and all tests, in WORKERS=2 processes"
	@echo "make test-quick  run the tests that are not marked slow"
	@echo "make lab         open the notebooks in JupyterLab"
	@echo "make docs        build the site in _docs/ (requires Quarto)"
	@echo "make lock        upgrade requirements.lock to the latest versions that pyproject.toml allows (requires uv)"
	@echo "table4, reports and records accept PROFILE=cpu SEEDS=3 OVERRIDES='{dataset: my_crops, epochs: 4}'"
	@echo "reports and records accept ONLY='table1 table4', and PLAN=True to list the runs and their estimated time"

setup: $(INSTALL_STAMP)

$(INSTALL_STAMP): pyproject.toml requirements.lock
	@if ! $(BIN)/python -m pip --version >/dev/null 2>&1; then \
		$(PYTHON) -c 'import sys; sys.exit(not (3, 12) <= sys.version_info < (3, 15))' 2>/dev/null || \
			{ echo "vgosl requires Python 3.12 to 3.14. Install it and run: make PYTHON=/path/to/$(PINNED_PYTHON)" >&2; exit 1; }; \
		$(PYTHON) -m venv .venv || \
			{ echo "$(PYTHON) could not create .venv. On Debian and Ubuntu, install python3-venv." >&2; exit 1; }; \
	fi
	@echo "Installing vgosl into .venv. The first installation takes a few minutes and about 6 GB."
	@$(BIN)/python -m pip install --quiet --disable-pip-version-check --requirement requirements.lock --editable '.[dev]' || \
		{ echo "pip failed with the error above. Check the package index and free disk space, then run make again." >&2; \
		  echo "After a change to the dependencies in pyproject.toml, run make lock first." >&2; exit 1; }
	@touch $@

# One resolution for every platform and Python version, with environment markers and no index URL.
lock:
	@command -v $(UV) >/dev/null || { echo "make lock requires uv: pip install uv, or set UV=/path/to/uv" >&2; exit 1; }
	$(UV) pip compile pyproject.toml --extra dev --universal --python-version 3.12 --upgrade --quiet \
		--no-annotate --custom-compile-command 'make lock' --output-file requirements.lock

table4: $(INSTALL_STAMP)
	@$(call run_notebook,table4)

reports: $(INSTALL_STAMP)
	@$(call run_notebook,all,$(SELECTION))

records: $(INSTALL_STAMP)
	@$(call run_notebook,all,$(SELECTION) -p mode records)

tables: $(INSTALL_STAMP)
	@$(call run_notebook,all,-p mode tables $(if $(TIMINGS),-p timings '$(TIMINGS)'))

test: $(INSTALL_STAMP)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/pytest --quiet tests/test_exports.py
	$(PYTEST) --ignore tests/test_exports.py

test-quick: $(INSTALL_STAMP)
	$(PYTEST) --quiet -m 'not slow'

lab: $(INSTALL_STAMP)
	$(BIN)/jupyter lab

# This check runs first, because nbdev tries to install a missing Quarto with sudo.
quarto:
	@command -v quarto >/dev/null || \
		{ echo "The site requires Quarto: https://quarto.org/docs/get-started/, or conda install -c conda-forge quarto" >&2; exit 1; }

docs: quarto $(INSTALL_STAMP)
	@rm -rf _proc
	$(BIN)/nbdev-docs
	@echo "Built _docs/. To serve it, with search: $(BIN)/python -m http.server --bind 127.0.0.1 --directory _docs"
