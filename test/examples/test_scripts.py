"""The example scripts, run briefly as a user would."""

import csv
import math
import re

import pytest
import torch
from pettingzoo.classic.connect_four import connect_four

from shared.envs import gym_env, taxi_starts
from shared.games import board_games, foraging_env
from support import needs_new


@needs_new
@pytest.mark.parametrize(
    ("command", "least"),
    [
        ("ppo.py --frames 8192", -200),
        ("ppo.py --env CartPole-v1 --frames 12000", 100),
        ("discrete_sac.py --frames 4000", -200),
        ("multi_agent.py --frames 16000", 0.7),
        ("multi_agent.py --algorithm masac --frames 3200", 0),
    ],
)
def test_training_scripts(command, least, script, few_foraging_games, tmp_path):
    few_foraging_games(100)
    last_line = script(command, "--out", tmp_path)[-1]
    assert float(re.fullmatch(r"greedy return: (\S+)", last_line)[1]) >= least
    rows = list(csv.DictReader((tmp_path / "curve.csv").read_text().split()))
    assert rows
    assert all(math.isfinite(float(row["return"])) for row in rows)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert any(key.startswith("actor") for key in torch.load(tmp_path / "checkpoint.pt"))


@pytest.mark.parametrize(
    ("flags", "least_won"),
    [
        ("--frames 16000 --frames-per-batch 2048", (85, 65)),
        (
            "--algorithm sac --frames 12000 --frames-per-batch 1024 --updates-per-batch 30 "
            "--alpha 0.1 --lr 0.004 --hidden 64 --polyak 0.8",
            (85, 65),
        ),
        ("--env connect_four --frames 512 --frames-per-batch 512 --envs 16 --games 20", (0, 0)),
    ],
)
def test_self_play(flags, least_won, script):
    """On tic-tac-toe, random moves win 58% of the games as first player and 29% as second."""
    lines = script(f"self_play.py --games 200 {flags}")[-2:]
    for line, seat, least in zip(lines, ("first", "second"), least_won, strict=True):
        shares = re.fullmatch(rf"{seat} player: (\S+)% won, (\S+)% drawn, (\S+)% lost", line)
        assert sum(map(float, shares.groups())) == pytest.approx(100, abs=0.2)
        assert float(shares[1]) >= least


def test_board_games_follow_pettingzoo():
    env, game = board_games("connect_four", 1, seed=0), connect_four.env()
    game.reset()
    state = env.reset()
    for column in (0, 1, 0, 1, 0, 1, 2, 1):  # the second player connects four
        seen = game.last()[0]
        assert state["observation"][0, :7].tolist() == seen["action_mask"].tolist()
        assert state["observation"][0, 7:].tolist() == seen["observation"].ravel().tolist()
        game.step(column)
        step, state = env.step_and_maybe_reset(state.set("action", torch.tensor([column])))
    assert step["next", "terminated"].all()
    assert step["next", "player", "reward"].flatten().tolist() == [-1, 1]
    assert step["next", "episode_return"] == -1 and state["episode_return"] == 0


@pytest.mark.parametrize(
    "command",
    [
        "ppo.py --envs 0",
        "ppo.py --gamma 1.5",
        "ppo.py --gamma nan",
        "ppo.py --epochs 0",
        "ppo.py --frames 0",
        "ppo.py --lr -1",
        "ppo.py --hidden 8 0",
        "ppo.py --seed -1",
        "ppo.py --device gpu",
        "discrete_sac.py --polyak 2",
        "discrete_sac.py --alpha 0",
        "multi_agent.py --batch-size 0",
        "self_play.py --games 0",
    ],
)
def test_a_flag_out_of_range_is_refused_by_name(command, script, tmp_path):
    with pytest.raises(SystemExit, match=f"^{command.split()[1]} must be"):
        script(command)
    assert not any(tmp_path.iterdir())


def test_a_loss_that_is_not_finite_stops_the_run(script):
    with pytest.raises(SystemExit, match=r"Stopped: a loss is not finite \(loss_actor = nan"):
        script("discrete_sac.py --impl torchrl")


def test_the_demo(script):
    _, theirs, ours = script("nan_demo.py")
    assert "nan" in theirs
    assert "loss_actor" in ours
    assert "nan" not in ours


def test_the_environments_follow_the_default_dtype(float64):
    for env in (
        gym_env("CartPole-v1", 2, seed=0),
        foraging_env("Foraging-5x5-2p-1f-v3", 2, seed=0),
        board_games("tictactoe", 2, seed=0),
    ):
        step = env.step(env.reset().update(env.full_action_spec.zero()))
        floats = {x.dtype for x in step.values(True, True) if x.is_floating_point()}
        assert floats == {torch.float64}


def test_taxi_is_evaluated_from_all_300_starts():
    assert len(taxi_starts("Taxi-v4", "cpu").reset()["observation"].unique()) == 300


def test_a_seed_decides_foraging_whatever_was_played_before():
    env = foraging_env("Foraging-5x5-2p-1f-v3", 30, seed=0)
    first = env.reset()["agents", "observation"]
    env.set_seed(0)
    assert env.reset()["agents", "observation"].equal(first)


def test_the_foraging_mask_follows_the_rules():
    env = foraging_env("Foraging-5x5-2p-1f-v3", 30, seed=0)
    masks = env.reset()["agents", "action_mask"]
    for copy, mask in zip(env.games, masks, strict=True):
        game = copy.env.unwrapped
        allowed = [sorted(a.value for a in game._valid_actions[player]) for player in game.players]
        assert [row.nonzero()[:, 0].tolist() for row in mask] == allowed
