"""The example scripts, run briefly as a user would."""

import csv
import math
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from shared.envs import ForagingBatch, GymBatch, TaxiStarts
from support import needs_new

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(script, *flags):
    command = [sys.executable, str(EXAMPLES / script), *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True)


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
def test_training_scripts(command, least, tmp_path):
    process = run(*command.split(), "--out", tmp_path)
    assert process.returncode == 0, process.stderr
    assert float(re.fullmatch(r"greedy return: (\S+)", process.stdout.splitlines()[-1])[1]) >= least
    rows = list(csv.DictReader((tmp_path / "curve.csv").read_text().split()))
    assert rows
    assert all(math.isfinite(float(row["return"])) for row in rows)
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert any(key.startswith("actor") for key in torch.load(tmp_path / "checkpoint.pt"))


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    process = run("discrete_sac.py", "--impl", "torchrl", "--out", tmp_path)
    assert process.returncode == 1
    assert "Stopped: a loss is not finite (loss_actor = nan" in process.stderr


def test_the_demo():
    _, theirs, ours = run("nan_demo.py").stdout.splitlines()[-3:]
    assert "nan" in theirs
    assert "loss_actor" in ours
    assert "nan" not in ours


def test_the_mask_after_an_episodes_end_is_that_of_its_last_state():
    env = GymBatch("Taxi-v4", 3, seed=0)
    steps, taxi = env.rollout(205, break_when_any_done=False).flatten(), env.envs[0].unwrapped
    assert steps["next", "done"].any()
    for side in (steps, steps["next"]):
        expected = [
            taxi.action_mask(state).astype(bool).tolist() for state in side["observation"].tolist()
        ]
        assert side["action_mask"].tolist() == expected


def test_taxi_is_evaluated_from_all_300_starts():
    assert len(TaxiStarts("Taxi-v4", "cpu").reset()["observation"].unique()) == 300


def test_the_foraging_mask_follows_the_rules():
    env = ForagingBatch("Foraging-5x5-2p-1f-v3", 30, seed=0)
    masks = env.reset()["agents", "action_mask"]
    for copy, mask in zip(env.envs, masks, strict=True):
        game = copy.unwrapped
        allowed = [sorted(a.value for a in game._valid_actions[player]) for player in game.players]
        assert [row.nonzero()[:, 0].tolist() for row in mask] == allowed


@needs_new
def test_a_grpo_step_on_the_real_model_with_greedy_rollouts():
    grpo = pytest.importorskip("grpo")
    from torchrl_safe import TokenPPOLoss

    settings = grpo.Settings(temperature=0, max_new_tokens=5)
    tokenizer, model = grpo.load(settings)
    prompts = list(grpo.PROMPTS[:4])
    batch = grpo.roll_out(model, tokenizer, prompts, settings).set("advantage", torch.ones(4))
    assert len(batch["mask"].sum(1).unique()) > 1, "the completions should be of uneven length"
    assert torch.equal(
        batch["tokens"], grpo.roll_out(model, tokenizer, prompts, settings)["tokens"]
    )

    loss = TokenPPOLoss(grpo.as_actor(model, 0, "log_prob"))
    out = loss(batch)
    assert out["mult_prob_error"] == pytest.approx(1, abs=1e-3)
    out["loss_objective"].backward()
    torch.optim.SGD(model.parameters(), 1e-4).step()
    assert loss(batch)["loss_objective"] < out["loss_objective"]
