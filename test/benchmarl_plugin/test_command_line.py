"""A sweep, its plot and its checkpoints, from a folder outside the checkout."""

import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
import torch

pytest.importorskip("benchmarl")

import hydra
from benchmarl.hydra_config import load_algorithm_config_from_hydra

import benchmarl_plot
from benchmarl_experiment import Settings, main
from benchmarl_plugin.experiments import every_algorithm, ours

pytestmark = pytest.mark.xdist_group("benchmarl_sweep")
SMALL = {"loggers": [], "render": False, "max_n_frames": 20, "checkpoint_interval": 10}
SMALL |= {"evaluation_interval": 10, "evaluation_episodes": 2, "off_policy_memory_size": 20}
SMALL |= {"on_policy_n_minibatch_iters": 1, "off_policy_n_optimizer_steps": 1}
SMALL |= {"on_policy_collected_frames_per_batch": 10, "off_policy_collected_frames_per_batch": 10}


def run(module, *arguments, cwd):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, cwd=cwd)
    assert process.returncode == 0, process.stderr[-2000:]
    return process.stdout


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    choices = ["algorithm=safe_mappo,safe_qmix,qmix", "seed=0,1", "task=vmas/balance"]
    small = ["task.max_steps=3", *(f"experiment.{key}={value}" for key, value in SMALL.items())]
    run("torchrl_safe.benchmarl", "-m", *choices, *small, "hydra.sweep.dir=.", cwd=folder)
    return folder


def evaluations(job):
    (path,) = job.glob("*/*.json")
    (seeds,) = json.loads(path.read_text())["vmas"]["balance"].values()
    (steps,) = seeds.values()
    return steps


@every_algorithm
def test_hydra_composes_each_algorithm_with_its_overrides(name):
    overrides = [f"algorithm=safe_{name}", "algorithm.agent_mask_key=null", "task=vmas/balance"]
    with hydra.initialize_config_module("benchmarl.conf", version_base=None):
        config = hydra.compose("config", overrides)
    assert load_algorithm_config_from_hydra(config.algorithm) == ours(name, agent_mask_key=None)


def test_the_plot_compares_the_sweeps_algorithms_over_its_seeds(sweep, capsys):
    benchmarl_plot.main(sweep)
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[1] for line in lines[:3]] == ["qmix:", "safemappo:", "safeqmix:"]
    low, high = sorted(fmean(evaluations(sweep / job)["step_2"]["return"]) for job in "01")
    assert lines[1].endswith(f"{(low + high) / 2:.2f} ({low:.2f} to {high:.2f} over 2 seeds)")
    assert (sweep / "returns.png").read_bytes().startswith(b"\x89PNG")


def test_a_folder_without_results_is_refused(tmp_path):
    with pytest.raises(SystemExit, match="holds no results"):
        benchmarl_plot.main(tmp_path)


def test_a_checkpoint_resumes(sweep):
    first, last = sorted(sweep.glob("2/*/checkpoints/*.pt"))
    last.unlink()
    assert "Algorithm: safe_qmix" in run("torchrl_safe.benchmarl.resume", first, cwd=sweep)
    assert torch.load(last)["state"]["total_frames"] == 20


def test_a_checkpoint_is_evaluated(sweep):
    (results,), (checkpoint,) = sweep.glob("3/*/*.json"), sweep.glob("3/*/checkpoints/*_20.pt")
    results.unlink()
    run("torchrl_safe.benchmarl.evaluate", checkpoint, cwd=sweep)
    assert evaluations(sweep / "3")["step_2"]["step_count"] == 20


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
