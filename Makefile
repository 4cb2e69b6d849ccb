# Each target creates the environment that it needs, from the pins in requirements/.
PYTHON ?= python3

.PHONY: demo test lint dev-env

demo: .venv-demo/.ready
	. .venv-demo/bin/activate && python cli/train_grpo.py --config-name grpo_smollm2_135m_cpu

test: dev-env
	. .venv-dev/bin/activate && python -m pytest

lint: dev-env
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

dev-env: .venv-dev/.ready

.venv-demo/.ready .venv-dev/.ready: requirements/demo.txt pyproject.toml setup.py

# The stamp comes last, so an interrupted installation starts again from nothing.
.venv-demo/.ready .venv-dev/.ready: .venv-%/.ready: requirements/%.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --constraint requirements/demo.txt torch
	$(@D)/bin/python -m pip install --quiet --requirement requirements/$*.txt
	$(@D)/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@
