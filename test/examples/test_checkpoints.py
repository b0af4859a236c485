"""Resuming a run, and evaluating a saved policy."""

import importlib.util
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.modules import EGreedyModule

import ppo
import torchrl_safe as safe
from shared import checkpoints
from shared.envs import gym_env
from shared.loops import OffPolicySettings, train_off_policy
from shared.networks import masked_actor, network
from shared.run import Report
from support import needs_new

# Written by version 0.1.0, which printed these returns at the end of the two runs.
STORED = Path(__file__).with_name("stored")
RELEASED = [("ppo.py", "ppo", "66.45"), ("discrete_sac.py", "sac", "81.75")]
SMALL = "--envs 4 --frames 200 --frames-per-batch 200 --hidden 8 --out run"
PPO = f"ppo.py --env CartPole-v1 {SMALL}"
needs_benchmarl = pytest.mark.skipif(not importlib.util.find_spec("benchmarl"), reason="BenchMARL")


def state():
    return torch.load("run/resume.pt")


def curve():
    return [row.split(",") for row in Path("run/curve.csv").read_text().split()[1:]]


def test_a_killed_run_resumes(script):
    flags = "--env CartPole-v1 --envs 4 --frames-per-batch 200 --checkpoint-every 200 --out run"
    command = [sys.executable, ppo.__file__, *flags.split(), "--frames", "1000000"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        # The later of a checkpoint's two files.
        while process.poll() is None and not Path("run/checkpoint.pt").exists():
            time.sleep(0.02)
        process.kill()
    killed = state()
    assert script("ppo.py --evaluate run")[-1].startswith("greedy return: ")
    end = killed["frames"] + 400
    script(f"ppo.py --resume run --frames {end}")
    assert [int(frames) for frames, _ in curve()] == list(range(200, end + 1, 200))
    assert state()["curve"][:-2] == killed["curve"]
    assert state()["parts"]["optimizer"]["state"][0]["step"] == 4 * end / 200


@pytest.mark.parametrize(
    "command",
    [
        "ppo.py --env CartPole-v1",
        "discrete_sac.py --env CartPole-v1 --random-frames 0 --updates-per-batch 3",
        "self_play.py --games 20",
        "self_play.py --games 20 --algorithm sac --updates-per-batch 3",
        "multi_agent.py --algorithm masac --updates-per-batch 3",
        pytest.param("multi_agent.py", marks=needs_new),
        pytest.param("benchmarl_experiment.py --algorithm masac", marks=needs_benchmarl),
    ],
)
def test_every_script_picks_up_all_that_it_saved(command, script, few_foraging_games):
    few_foraging_games(4)
    name = command.split()[0]
    script(f"{command} {SMALL}")
    first = state()
    script(f"{name} --resume run")  # nothing is left to train
    second = state()
    assert first.pop("settings") == second.pop("settings")
    torch.testing.assert_close(second, first, rtol=0, atol=0)

    script(f"{name} --resume run --frames 400")
    third = state()
    assert third["frames"] == 400
    for key, part in first["parts"].items():
        if "param_groups" in part:
            assert third["parts"][key]["state"][0]["step"] > part["state"][0]["step"]
        if "steps" in part:
            assert third["parts"][key]["count"] > part["count"]


def test_a_teams_stored_steps_from_before_they_had_a_mask_still_count(script, few_foraging_games):
    few_foraging_games(2)
    script(f"multi_agent.py --algorithm qmix --updates-per-batch 1 {SMALL}")
    earlier = state()
    steps = earlier["parts"]["replay"]["steps"]
    for agents in (steps["agents"], steps["next"]["agents"]):
        del agents["mask"], agents["truncated"]
    torch.save(earlier, "run/resume.pt")
    script("multi_agent.py --resume run --frames 400")
    steps = state()["parts"]["replay"]["steps"]
    assert steps["agents"]["mask"].all() and steps["next"]["agents"]["mask"][:200].all()


def test_evaluating_gives_the_trained_return_and_writes_nothing(script, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    trained = script(f"{PPO} --frames 2000")[-1]
    before = files()
    assert script("ppo.py --evaluate run --seed 5")[-1] == trained
    assert files() == before


@needs_new  # tensordict 0.11 cannot read the state_dict of a later one
@pytest.mark.parametrize(("name", "folder", "expected"), RELEASED)
def test_a_checkpoint_of_the_released_version_evaluates(name, folder, expected, script):
    assert script(f"{name} --evaluate", STORED / folder)[-1] == f"greedy return: {expected}"
    shutil.copy(STORED / folder / "checkpoint.pt", "alone.pt")
    lines = script(f"{name} --evaluate alone.pt --env CartPole-v1 --hidden 8")
    assert lines[-1] == f"greedy return: {expected}"


def test_checkpoint_pt_is_still_the_losss_state_dict(script):
    script(PPO)
    env = gym_env("CartPole-v1", 1, seed=0)
    actor = masked_actor(network(env, 2, (8,), torch.nn.Tanh), safe.MaskedCategorical)
    critic = TensorDictModule(
        network(env, 1, (8,), torch.nn.Tanh), ["observation"], ["state_value"]
    )
    keys = safe.ClipPPOLoss(actor, critic).load_state_dict(torch.load("run/checkpoint.pt"))
    assert not keys.missing_keys + keys.unexpected_keys


def test_a_write_that_is_cut_short_leaves_the_earlier_file(tmp_path):
    path = tmp_path / "resume.pt"
    checkpoints.write({"frames": 1}, path)
    with pytest.raises(TypeError, match="pickle"):
        checkpoints.write({"frames": 2, "unsaveable": (x for x in ())}, path)
    assert torch.load(path) == {"frames": 1}


def test_metrics_go_to_tensorboard(script):
    script(f"{PPO} --frames 400")
    log = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in log.Scalars("loss_critic")] == [200, 400]
    returns = [float(value) for _, value in curve()]
    assert [event.value for event in log.Scalars("return")] == pytest.approx(returns)


def test_exploration_anneals_with_the_frames_and_is_resumed(tmp_path):
    def epsilon_after(frames, **options):
        sizes = {"envs": 2, "frames_per_batch": 20, "batch_size": 4, "updates_per_batch": 1}
        settings = OffPolicySettings(env="CartPole-v1", frames=frames, lr=0.1, **sizes, **options)
        env = gym_env(settings.env, 2, seed=0)
        actor = masked_actor(torch.nn.Linear(4, 2), safe.MaskedCategorical)
        critic = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["action_value"])
        loss = safe.DiscreteSACLoss(actor, critic, action_space="categorical", num_actions=2)
        loss.make_value_estimator()
        greedy = EGreedyModule(env.action_spec, eps_init=1, eps_end=0, annealing_num_steps=100)
        policy = TensorDictSequential(actor, greedy)
        train_off_policy(env, policy, loss, settings, Report("sac", settings), exploration=greedy)
        return greedy.eps.item()

    assert epsilon_after(40, out=tmp_path) == pytest.approx(0.6, abs=1e-5)
    assert epsilon_after(60, resume=tmp_path) == pytest.approx(0.4, abs=1e-5)


def test_what_cannot_be_picked_up_is_refused(script):
    script(PPO)
    shutil.copytree(STORED / "ppo", "old")
    Path("old/run.json").write_text("{")
    Path("cut.pt").write_bytes(Path("run/checkpoint.pt").read_bytes()[:999])
    for command, message in [
        ("ppo.py --resume old", "--resume takes the folder of a run that has written resume.pt"),
        ("ppo.py --resume run --gamma 0.5", "--gamma cannot change with --resume"),
        ("ppo.py --resume run --evaluate run", "Pass one of them"),
        ("discrete_sac.py --resume run", "another script's run"),
        ("ppo.py --evaluate nowhere", "--evaluate takes the folder"),
        ("ppo.py --evaluate old", "run.json is damaged"),
        ("ppo.py --evaluate cut.pt", "cut.pt is damaged"),
        ("ppo.py --evaluate run --hidden 9", "does not fit these networks"),
    ]:
        with pytest.raises(SystemExit, match=message):
            script(command)
