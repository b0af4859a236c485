PYTHON ?= python3
BIN := .venv/bin
# BenchMARL pins TorchRL 0.11, so it has an environment of its own.
OLD_BIN := .venv-benchmarl/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadgroup
CURVES := $(BIN)/python examples/benchmarks/return_curves.py --benchmarl-python $(OLD_BIN)/python

.PHONY: demo test test-benchmarl lint docs curves gpu-check

demo: .venv/.examples
	$(BIN)/python examples/nan_demo.py
	$(BIN)/python examples/discrete_sac.py

test: .venv/.everything
	$(BIN)/python $(PYTEST)

test-benchmarl: .venv-benchmarl/.everything
	$(OLD_BIN)/python -c "import torchrl_safe.benchmarl"
	$(OLD_BIN)/python $(PYTEST)

lint: .venv/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.everything
	$(BIN)/mkdocs build --strict --quiet

curves: .venv/.examples .venv-benchmarl/.everything
	$(CURVES) --jobs 2

gpu-check: .venv/.everything .venv-benchmarl/.everything
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'No CUDA device found.')"
	$(BIN)/python -m pytest -k cuda --backend inductor
	$(BIN)/python examples/benchmarks/lock_step.py --device cuda
	$(CURVES) --jobs 4 --device cuda

# torch goes in first, so that no other package chooses its build.
.venv/.torch .venv-benchmarl/.torch: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) torch
	touch $@

.venv/.examples: .venv/.torch setup.py
	$(BIN)/python $(INSTALL) --editable ".[examples]" "torchrl==0.15.*"
	touch $@

.venv/.everything: .venv/.examples
	$(BIN)/python $(INSTALL) --editable ".[test,llm,dev]"
	touch $@

# Without its dependencies BenchMARL leaves out torchvision and av, which only record videos.
.venv-benchmarl/.everything: .venv-benchmarl/.torch setup.py
	$(OLD_BIN)/python $(INSTALL) --editable ".[test]" torchrl==0.11.1 hydra-core vmas
	$(OLD_BIN)/python $(INSTALL) --no-deps benchmarl==1.5.2
	touch $@
