# Needs only Python 3.11 or later and make. Everything is installed into $(VENV).

VENV ?= .venv
TORCH := 2.13.0
BIN := $(VENV)/bin
# Written last, so that an install that was interrupted runs again.
INSTALLED := $(VENV)/.labkit-installed

NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < (3, 11))'
PYTHON ?= $(shell for python in python3 python3.13 python3.12 python3.11 python; do \
	$$python $(NEW_ENOUGH) >/dev/null 2>&1 && echo $$python && exit; done; echo python3)

.PHONY: help setup lab test lint notebooks matrix package

help:
	@echo "make lab        open the course in JupyterLab (installs first, if needed)"
	@echo "make test       ruff, mypy, pytest, and every notebook through papermill"
	@echo "make setup      only install, into $(VENV)"
	@echo "make lint       only ruff, mypy and import-linter"
	@echo "make notebooks  refresh the committed outputs; NOTEBOOKS='03 05' for some"
	@echo "make matrix     the tests and the course on each supported torch; RELEASES=2.11 for one"
	@echo "make package    install from a wheel and from git into new environments, and use each"

setup: $(INSTALLED)

# Containers and WSL2 often have only root. The server keeps its token and stays on loopback.
lab: setup
	PATH="$(abspath $(BIN)):$$PATH" JUPYTER_PREFER_ENV_PATH=1 $(BIN)/python -m jupyterlab --allow-root \
		--LabApp.default_url=/lab/tree/notebooks/00_start_here.ipynb $(LAB_FLAGS)

lint: setup
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/python -m pytest --junitxml=build/pytest.xml
	$(BIN)/python -m labkit run --output-dir build/notebooks --junit build/notebooks.xml

notebooks: setup
	$(BIN)/python -m labkit.course.refresh $(NOTEBOOKS)

matrix: setup
	$(BIN)/python tools/matrix.py $(RELEASES)

package: setup
	$(BIN)/python tools/package.py torch==$(TORCH)

$(INSTALLED): pyproject.toml Makefile
	@if ! { $(BIN)/python $(NEW_ENOUGH) && $(BIN)/python -m pip --version; } >/dev/null 2>&1; then \
		if $(BIN)/python -V >/dev/null 2>&1 && ! $(BIN)/python $(NEW_ENOUGH); then \
			echo "$(VENV) has $$($(BIN)/python -V 2>&1), and labkit needs 3.11 or later." >&2; \
			echo "Remove that folder, or name another: make setup VENV=path" >&2; exit 1; fi; \
		if ! "$(PYTHON)" $(NEW_ENOUGH) >/dev/null 2>&1; then \
			echo "labkit needs Python 3.11 or later, and $(PYTHON) is $$("$(PYTHON)" -V 2>&1 \
				| grep '^Python' || echo not installed)." >&2; \
			echo "Install a newer one, or name it: make setup PYTHON=/path/to/python3.11" >&2; exit 1; fi; \
		echo "$(PYTHON) -m venv $(VENV)"; \
		"$(PYTHON)" -m venv $(VENV) || { \
			echo "Could not create $(VENV). On Debian and Ubuntu: apt install python3-venv" >&2; exit 1; }; \
	fi
	$(BIN)/python -m pip install --disable-pip-version-check torch==$(TORCH) --editable '.[dev]'
	@touch $@
