PYTHON ?= python3
BIN := .venv/bin
# BenchMARL pins TorchRL 0.11, so it has an environment of its own.
OLD_BIN := .venv-benchmarl/bin
# JAX is large, and only SMAX needs it.
SMAX_BIN := .venv-smax/bin
# BenchMARL and JAX together, for its tasks on SMAX and Hanabi.
BENCH_BIN := .venv-bench/bin
INSTALL := -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadgroup
VERSIONS := 0.12 0.13 0.14
COMPARISONS := test/distributions test/modules test/objectives test/conformance \
	test/test_differential.py \
	-k "stock or torchrl or estimators or random_cases or stored_action or static or (cell and poison)"
# The columns of the conformance table that state the guarantee.
GUARANTEE := test_cell and (stock_on_the_valid_rows or all_true or poison)
TRAINING := --benchmarl-python $(OLD_BIN)/python --jobs 2

.PHONY: demo smax test test-benchmarl test-versions test-older lint docs test-environments
.PHONY: smax-table test-smax-tasks
.PHONY: twins curves figures mask-bugs gpu-check

demo: .venv/.examples
	$(BIN)/python examples/nan_demo.py
	$(BIN)/python examples/deaths_demo.py
	$(BIN)/python examples/discrete_sac.py

smax: .venv-smax/.everything
	$(SMAX_BIN)/python examples/smax.py $(FLAGS)

# Run it again after an interruption, and it goes on where it was. XLA's YNNPACK kernels are slow
# on SMAX's small arrays; the flag is experimental, so constraints.txt pins JAX.
smax-table: export XLA_FLAGS := --xla_cpu_experimental_ynn_fusion_type=
SWEEP := $(BENCH_BIN)/python -m torchrl_safe.benchmarl -m +preset=smax $(FLAGS)
smax-table: .venv-bench/.everything
	$(SWEEP) hydra.sweep.dir=runs/mappo algorithm=safe_mappo,mappo \
		task=smax/2s3z,smax/3s5z,smax/smacv2_5_units seed=0,1,2,3,4
	$(SWEEP) hydra.sweep.dir=runs/qmix algorithm=safe_qmix,qmix task=smax/3m,smax/2s3z seed=0,1,2
	$(SWEEP) hydra.sweep.dir=runs/multi-step algorithm=safe_qmix task=smax/2s3z seed=0,1,2 \
		algorithm.double_dqn=true algorithm.n_steps=5
	for sweep in mappo qmix multi-step; do \
		$(BENCH_BIN)/python -m torchrl_safe.report runs/$$sweep || exit; done

test-smax-tasks: .venv-bench/.everything
	$(BENCH_BIN)/python -c "import jaxmarl, torchrl_safe.benchmarl"
	$(BENCH_BIN)/python -m pytest test/benchmarl_plugin/test_jax_tasks.py

test: .venv/.everything
	$(BIN)/python $(PYTEST)

# The games whose libraries are too large for CI, and the manual's two scripts at full length.
test-environments: .venv-smax/.everything
	$(SMAX_BIN)/python $(INSTALL) hypothesis pytest box2d rlcard shimmy open_spiel
	TRAIN_IN_FULL=1 $(SMAX_BIN)/python -m pytest test/envs test/examples/test_smax.py

# The functions and the audit depend on no TorchRL version.
test-benchmarl: .venv-benchmarl/.everything
	$(OLD_BIN)/python -c "import torchrl_safe.benchmarl"
	$(OLD_BIN)/python $(PYTEST) --skip-audits --ignore test/functional --ignore test/test_testing.py $(ONLY)

# The versions between those two, against their own classes.
test-versions: $(VERSIONS:%=test-on-%)

$(VERSIONS:%=test-on-%): test-on-%: .venv/torchrl-%
	PYTHONPATH=$< $(BIN)/python -m pytest --skip-audits $(COMPARISONS)

# As much of those two as fits into CI's 20 minutes.
test-older:
	$(MAKE) test-benchmarl test-versions \
		ONLY='-k "benchmarl or (test_docs and (multi-agent or benchmarking)) or ($(GUARANTEE))"' \
		COMPARISONS='test/conformance/test_table.py -k "$(GUARANTEE)"'

lint: .venv/.everything
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.everything
	$(BIN)/mkdocs build --strict --quiet

twins: .venv/.examples .venv-benchmarl/.everything
	$(BIN)/python examples/benchmarks/twin_runs.py $(TRAINING) $(FLAGS)

curves: twins
	$(BIN)/python examples/benchmarks/return_curves.py $(TRAINING)

figures: .venv/.examples
	$(BIN)/python examples/benchmarks/draw_docs.py

mask-bugs: .venv-smax/.everything
	$(SMAX_BIN)/python $(INSTALL) box2d chess minigrid rlcard vmas
	$(SMAX_BIN)/python examples/benchmarks/find_mask_bugs.py $(FLAGS)

# Installs nothing, not even this package.
gpu-check: export PYTHONPATH := $(CURDIR)$(if $(PYTHONPATH),:$(PYTHONPATH))
gpu-check:
	$(PYTHON) examples/benchmarks/gpu_check.py $(FLAGS)

# torch goes in first, so that no other package chooses its build.
.venv/.torch .venv-benchmarl/.torch .venv-smax/.torch .venv-bench/.torch: constraints.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) torch
	touch $@

.venv/.examples: .venv/.torch setup.py
	$(BIN)/python $(INSTALL) --editable ".[examples]" "torchrl==0.15.*"
	touch $@

.venv/.everything: .venv/.examples
	$(BIN)/python $(INSTALL) --editable ".[test,llm,dev]"
	touch $@

.venv/torchrl-%: .venv/.everything
	rm -rf $@
	$(BIN)/python $(INSTALL) --no-deps --target $@ "torchrl==$*.*" "tensordict==$*.*"

.venv-smax/.everything: .venv-smax/.torch setup.py
	$(SMAX_BIN)/python $(INSTALL) --editable ".[smax]" "torchrl==0.15.*"
	touch $@

.venv-bench/.everything: .venv-bench/.torch setup.py
	$(BENCH_BIN)/python $(INSTALL) --editable ".[test,smax]" torchrl==0.11.1 hydra-joblib-launcher
	$(BENCH_BIN)/python $(INSTALL) --no-deps benchmarl==1.5.2
	touch $@

# Without its dependencies BenchMARL leaves out torchvision and av, which only record videos.
.venv-benchmarl/.everything: .venv-benchmarl/.torch setup.py
	$(OLD_BIN)/python $(INSTALL) --editable ".[test]" torchrl==0.11.1 hydra-core vmas
	$(OLD_BIN)/python $(INSTALL) --no-deps benchmarl==1.5.2
	touch $@
