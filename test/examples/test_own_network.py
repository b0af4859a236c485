"""The scripts with a user's own network."""

import json
import sys
from pathlib import Path

import gymnasium
import pytest
import torch

NETWORKS = """
from torch import nn

def convolutional(spec, outputs):
    assert spec.shape == (1, 2, 2)
    return nn.Sequential(nn.Conv2d(1, 7, 2), nn.Flatten(), nn.LazyLinear(outputs))

def table(spec, outputs):
    return nn.Embedding(spec.n, outputs)

def too_wide(spec, outputs):
    return nn.Embedding(spec.n, outputs + 1)

def forgetful(spec, outputs):
    table(spec, outputs)
"""
BRIEF = "--envs 4 --frames 100 --frames-per-batch 100 --batch-size 50 --out run"


@pytest.fixture(autouse=True)
def users_module(tmp_path, monkeypatch):
    def pictured():
        return gymnasium.wrappers.ReshapeObservation(gymnasium.make("CartPole-v1"), (1, 2, 2))

    spec = gymnasium.envs.registration.EnvSpec("Pictured-v0", pictured)
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    (tmp_path / "my_nets.py").write_text(NETWORKS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("my_nets", None)


@pytest.mark.parametrize("command", ["ppo.py", "discrete_sac.py --updates-per-batch 2"])
def test_it_trains_resumes_and_evaluates(command, script):
    def kernels():
        weights = torch.load("run/checkpoint.pt")
        return [x for key, x in weights.items() if key.endswith("net.0.weight")]

    name = command.split()[0]
    network = "--network my_nets:convolutional"
    script(f"{command} {BRIEF} --env Pictured-v0 {network}")
    first = kernels()
    assert len(first) >= 2
    trained = script(f"{name} --resume run --frames 200 {network}")[-1]
    assert not any(map(torch.equal, first, kernels()))
    assert script(f"{name} --evaluate run {network}")[-1] == trained


@pytest.mark.parametrize("flag", ["--evaluate", "--resume"])
@pytest.mark.parametrize("setting", ["network", "env"])
def test_a_folder_cannot_choose_what_is_imported(setting, flag, script):
    Path("run").mkdir()
    Path("run/run.json").write_text(json.dumps({"settings": {setting: "my_nets:table"}}))
    with pytest.raises(SystemExit, match=f"name it yourself: --{setting} my_nets:table"):
        script(f"ppo.py {flag} run")
    assert "my_nets" not in sys.modules


def test_a_discrete_state_is_an_index(script):
    script(f"ppo.py {BRIEF} --env FrozenLake-v1 --network my_nets:table")
    assert (16, 4) in [getattr(x, "shape", 0) for x in torch.load("run/checkpoint.pt").values()]


def test_a_run_from_before_the_flag_cannot_gain_a_network(script):
    script(f"ppo.py {BRIEF} --env CartPole-v1")
    state = torch.load("run/resume.pt")
    del state["settings"]["network"], state["settings"]["overwrite"]
    torch.save(state, "run/resume.pt")
    with pytest.raises(SystemExit, match="--network cannot change with --resume"):
        script("ppo.py --resume run --network my_nets:table")
    script("ppo.py --resume run")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("my_nets", "is a module"),
        ("my_nets:absent", "no attribute 'absent'"),
        ("absent:table", "No module named"),
        ("my_nets:forgetful", "found NoneType"),
        ("my_nets:too_wide", r"shape \(2, 6\).*found \(2, 7\)"),
    ],
)
def test_a_bad_network_is_refused(name, message, script):
    with pytest.raises(SystemExit, match=f"^--network .*{message}"):
        script(f"ppo.py {BRIEF} --network {name}")
