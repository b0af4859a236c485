"""Sweeps, their checkpoints and their report, from a folder outside the checkout."""

import json
import multiprocessing
import os
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch
from filelock import FileLock

pytest.importorskip("benchmarl")

import hydra
from benchmarl.environments import task_config_registry
from benchmarl.hydra_config import load_algorithm_config_from_hydra

from benchmarl_experiment import Settings, main
from benchmarl_plugin.experiments import every_algorithm, ours
from torchrl_safe.benchmarl import SafeExperiment
from torchrl_safe.benchmarl._presets import config_with_presets
from torchrl_safe.report import read_runs

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|divisible|No episode terminated)")
SMALL = {"loggers": [], "render": False, "max_n_frames": 40, "checkpoint_interval": 10}
SMALL |= {"evaluation_interval": 10, "evaluation_episodes": 2, "off_policy_memory_size": 40}
SMALL |= {"on_policy_n_minibatch_iters": 1, "off_policy_n_optimizer_steps": 1}
SMALL |= {"on_policy_collected_frames_per_batch": 10, "off_policy_collected_frames_per_batch": 10}
SMALL |= {"keep_checkpoints_num": "null"}
SWEEP = ["-m", "hydra.sweep.dir=runs", "task=vmas/balance", "task.max_steps=3"]
SWEEP += ["model.num_cells=[4]", "critic_model.num_cells=[4]"]
SWEEP += [f"experiment.{key}={value}" for key, value in SMALL.items()]
PLUG_IN = "torchrl_safe.benchmarl"


@pytest.fixture
def command(monkeypatch, tmp_path, capsys):
    """Runs a module in this process, which saves the imports, and gives what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module, *map(str, arguments)])
        capsys.readouterr()
        runpy.run_module(module, run_name="__main__")
        return capsys.readouterr().out

    return run


def contents(pattern="*/*/**/*"):
    return {x: x.read_bytes() for x in Path("runs").glob(pattern) if x.suffix in (".json", ".pt")}


def checkpoint(frames):
    (path,) = Path("runs").glob(f"*/*/checkpoints/checkpoint_{frames}.pt")
    return path


def updates(frames):
    """How many steps each optimiser had taken."""
    each = torch.load(checkpoint(frames))["optimizers"]["agents"].values()
    return {int(state["step"]) for states in each for state in states.values()}


@every_algorithm
def test_hydra_composes_each_algorithm_with_its_overrides(name):
    overrides = [f"algorithm=safe_{name}", "algorithm.agent_mask_key=null", "task=vmas/balance"]
    with hydra.initialize_config_module("benchmarl.conf", version_base=None):
        config = hydra.compose("config", overrides)
    assert load_algorithm_config_from_hydra(config.algorithm) == ours(name, agent_mask_key=None)


@pytest.mark.parametrize("name", ["smax/10m_vs_11m", "hanabi/5", "pettingzoo/zombies"])
def test_hydra_composes_each_kind_of_task(name):
    with hydra.initialize_config_module("benchmarl.conf", version_base=None):
        config = hydra.compose("config", ["algorithm=mappo", f"task={name}"])
    task = task_config_registry[name].get_task(dict(config.task))
    assert f"{task.env_name()}/{task.name}" == name


def composed(*overrides):
    with hydra.initialize_config_module("benchmarl.conf", version_base=None):
        return hydra.compose(config_with_presets(), ["task=smax/8m", *overrides])


def test_the_preset_gives_each_choice_its_own_part_and_yields_to_the_command_line():
    ppo = composed("+preset=smax", "algorithm=mappo", "model=layers/gru")
    q = composed(
        "+preset=smax", "algorithm=safe_qmix", "experiment.gamma=0.5", "model.num_cells=[9]"
    )
    assert (ppo.experiment.polyak_tau, q.experiment.polyak_tau) == (0.03, 0.15)
    assert q.experiment.gamma == 0.5 and q.model.norm_kwargs == {"normalized_shape": 9}
    assert ppo.critic_model.num_cells == [128, 128] and "num_cells" not in ppo.model
    assert not q.experiment.loggers and composed("algorithm=safe_qmix").experiment.loggers


@pytest.mark.parametrize("name", ["mappo", "ippo", "qmix", "vdn", "iql"])
def test_the_preset_gives_our_algorithm_and_benchmarls_the_same_settings(name):
    ours, theirs = (composed("+preset=smax", f"algorithm={x}") for x in (f"safe_{name}", name))
    defaults = composed(f"algorithm=safe_{name}").algorithm
    assert ours.experiment == theirs.experiment and ours.model == theirs.model
    assert dict(ours.algorithm) == {**defaults, **theirs.algorithm}


def test_a_sweep_that_grows_trains_only_what_is_new_and_keeps_its_arms_apart(command):
    brief = [*SWEEP, "experiment.max_n_frames=30", "experiment.evaluation_interval=20"]
    command(PLUG_IN, *brief, "algorithm=safe_mappo", "++algorithm.cooperative=false")
    first = contents()
    printed = command(PLUG_IN, *brief, "algorithm=safe_mappo", "++algorithm.cooperative=true,false")
    assert printed.count("is finished") == 1 and first.items() < contents().items()
    runs, notes = read_runs(Path("runs"))
    assert [run.arm for run in runs] == [f"safemappo cooperative={x}" for x in ("false", "true")]
    assert not notes and all(list(run.evaluations) == [10, 20, 30] for run in runs)
    assert runs[0].evaluations[30]["episode_length"] == [3, 3]


@pytest.mark.parametrize("writer", [PLUG_IN, "benchmarl.run"])
def test_evaluating_and_resuming_keep_every_evaluation(writer, command):
    """BenchMARL's own command writes the folders of earlier releases."""
    command(writer, *SWEEP, "algorithm=safe_qmix")
    shutil.move("runs", "moved")
    stored = {x.name: x.read_bytes() for x in Path("moved").rglob("*.json")}
    (path,) = Path("moved").rglob("checkpoint_20.pt")
    assert "\nreturn: " in command(f"{PLUG_IN}.evaluate", path)
    command(f"{PLUG_IN}.resume", path)
    shutil.move("moved", "runs")
    assert "is finished" in command(PLUG_IN, *SWEEP, "algorithm=safe_qmix")
    assert {x.name: x.read_bytes() for x in Path("runs").rglob("*.json")} == stored
    assert list(read_runs(Path("runs"))[0][0].evaluations) == [10, 20, 30, 40]
    assert updates(40) == {4 if writer == PLUG_IN else 2}


def test_an_evaluation_is_stored_where_the_run_has_none(command):
    command(PLUG_IN, *SWEEP, "algorithm=mappo", "experiment.evaluation_interval=40")
    printed = command(f"{PLUG_IN}.evaluate", checkpoint(20))
    (run,), _ = read_runs(Path("runs"))
    assert list(run.evaluations) == [10, 20, 40]
    assert f"\nreturn: {fmean(run.evaluations[20]['return']):.4g}\n" in printed


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_sweep_that_is_killed_at_each_write_ends_with_whole_curves(command):
    """Each attempt is killed in a write, a later one every time, until one gets through."""
    sweep = [*SWEEP, "algorithm=safe_mappo", "experiment.keep_checkpoints_num=1"]

    def attempt(writes):
        def fsync(descriptor):
            if not next(left):
                os.ftruncate(descriptor, 3)
                os.kill(os.getpid(), signal.SIGKILL)

        left, os.fsync = iter(range(writes, -1, -1)), fsync
        command(PLUG_IN, *sweep)

    seen = {}
    for writes in range(6):
        child = multiprocessing.get_context("fork").Process(target=attempt, args=[writes])
        child.start()
        child.join()
        for path in Path("runs").rglob("*.json"):
            steps = json.loads(path.read_bytes())["vmas"]["balance"]["safemappo"]["seed_0"]
            assert seen.items() <= steps.items()
            seen = {key: step for key, step in steps.items() if key != "absolute_metrics"}
        runs, notes = read_runs(Path("runs"))
        if child.exitcode != -signal.SIGKILL:
            break
        assert not runs and len(notes) == 1
    assert writes >= 4 and child.exitcode == 0 and not notes
    assert [list(run.evaluations) for run in runs] == [[10, 20, 30, 40]]
    assert updates(40) == {4} and len(contents("*/*/checkpoints/*")) == 1


def test_a_run_in_use_and_a_damaged_checkpoint_are_refused(command):
    command(PLUG_IN, *SWEEP, "algorithm=safe_mappo", "experiment.max_n_frames=10")
    path, before = checkpoint(10), contents()
    with FileLock(path.parents[1] / ".lock"), pytest.raises(SystemExit, match="Another process"):
        command(f"{PLUG_IN}.resume", path)
    assert contents() == before
    content = bytearray(before[path])
    content[len(content) // 4] ^= 1
    path.write_bytes(content)
    with pytest.raises(SystemExit, match=r"checkpoint_10\.pt is damaged"):
        command(f"{PLUG_IN}.evaluate", path)
    with pytest.raises(SystemExit, match=r"No such file.*absent\.pt"):
        command(f"{PLUG_IN}.resume", "absent.pt")


def test_a_resumed_run_has_its_optimisers_state_and_the_learning_rate_that_it_is_given(command):
    command(PLUG_IN, *SWEEP, "algorithm=safe_mappo", "experiment.max_n_frames=10")
    run = SafeExperiment.reload_from_file(checkpoint(10), {"lr": 0.5})
    for name, saved in torch.load(checkpoint(10))["optimizers"]["agents"].items():
        state = run.optimizers["agents"][name].state_dict()
        torch.testing.assert_close(state["state"], saved, rtol=0, atol=0)
        assert saved and state["param_groups"][0]["lr"] == 0.5
    run.close()


def test_a_users_game_is_a_task_on_the_command_line_of_a_new_process(tmp_path):
    own = ["task=pettingzoo/own", "task.make=pettingzoo.classic.rps.rps:parallel_env"]
    own += [
        "task.name=rps",
        "+task.options.max_cycles=3",
        "algorithm=safe_iql,ippo",
        "+preset=smax",
    ]
    own += [f"experiment.{kind}_policy_n_envs_per_worker=2" for kind in ("on", "off")]
    sweep = [x for x in SWEEP if x != "task=vmas/balance"]
    process = subprocess.run(
        [sys.executable, "-m", PLUG_IN, *sweep, *own], capture_output=True, text=True, cwd=tmp_path
    )
    assert process.returncode == 0, process.stderr[-2000:]
    (other, run), _ = read_runs(tmp_path)
    assert (other.arm, run.arm, run.task) == ("ippo", "safeiql", "pettingzoo/rps")
    assert run.settings["experiment.gamma"] == 0.97 and other.settings["algorithm.lmbda"] == 0.95
    assert run.evaluations[40]["episode_length"] == [3, 3]
    assert pickle.loads(run.path.with_name("config.pkl").read_bytes()).name == "rps"


def test_the_example_trains_where_agents_die_and_resumes(tmp_path, capsys):
    options = {"algorithm": "qmix", "env": "zombies", "envs": 1, "frames_per_batch": 150}
    main(Settings(**options, frames=150, out=tmp_path))
    main(Settings(**options, frames=300, resume=tmp_path))
    assert capsys.readouterr().out.count("greedy return: ") == 2
    assert [row.split(",")[0] for row in Path(tmp_path, "curve.csv").read_text().split()] == [
        "frames",
        "150",
        "300",
    ]
    assert list(read_runs(tmp_path)[0][0].evaluations) == [150, 300]
