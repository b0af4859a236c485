"""`smax.py` on a game that only a sacrifice wins, and on SMAX itself where JaxMARL is installed."""

import sys
from pathlib import Path

import pytest
import torch
from torchrl.envs import check_env_specs

from shared.teams import team_env
from support import close, since

SMALL = "smax.py --scenario sacrifice --envs 32 --frames-per-batch 256 --features 16 --games 64"
ON_POLICY = f"{SMALL} --batch-size 256 --frames 1500 --lr 0.01"


@since(13)
@pytest.mark.parametrize(
    ("flags", "last"),
    [("", "1.00"), ("--algorithm ippo --seed 1", "1.00"), ("--no-cooperative", "0.00")],
)
def test_only_a_cooperative_team_learns_the_sacrifice(script, flags, last):
    assert script(f"{ON_POLICY} {flags}")[-1] == f"win rate: {last}"


def test_qmix_learns_it_and_its_run_is_resumed_and_evaluated(script):
    updates = "--batch-size 64 --updates-per-batch 4 --lr 0.01"
    script(f"{SMALL} --algorithm qmix {updates} --frames 512 --out run")
    assert script("smax.py --resume run --frames 1024")[-1] == "win rate: 1.00"
    assert script("smax.py --evaluate run")[-1] == "win rate: 1.00"
    rows = Path("run/curve.csv").read_text().splitlines()
    assert rows[0] == "frames,win rate" and len(rows) == 5


@pytest.mark.parametrize(("bold", "total"), [(True, 1.0), (False, 0.2)])
def test_the_small_games_returns(bold, total):
    def policy(step):
        ranks = torch.arange(1, 4) if bold else torch.arange(3, 0, -1)
        return step.set(("agents", "action"), (step["agents", "action_mask"] * ranks).argmax(-1))

    env = team_env("sacrifice", 8, 0)
    check_env_specs(env)
    steps = env.rollout(9, policy, trust_policy=True)["next"]
    close(steps["reward"].sum(1), torch.full((8, 1), total))
    assert (steps["agents", "mask"][:, 0].sum(-1) == 2 - bold).all()
    assert steps["won"].sum() == 8 * bold


def test_without_jaxmarl_it_says_what_to_do(script, monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxmarl.environments.smax.smax_env", None)
    with pytest.raises(SystemExit, match=r"--scenario 2s3z needs JaxMARL .* `make smax`"):
        script("smax.py")


def test_smax_itself():
    pytest.importorskip("jaxmarl")
    with pytest.raises(SystemExit, match=r"--scenario must be one of 3m, 2s3z, .*; found 9z"):
        team_env("9z", 4, 0)
    env = team_env("3m", 4, 0)
    check_env_specs(env)
    assert env.observation_spec["state"].shape == (4, 60)  # what stored critics take
