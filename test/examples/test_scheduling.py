"""The scheduling example, and the export of a trained policy."""

import pytest
import torch
from torchrl.collectors.utils import split_trajectories
from torchrl.envs import ExplorationType, check_env_specs, set_exploration_type

import scheduling
import torchrl_safe as safe
from shared.envs import gym_env
from shared.export import export
from shared.networks import masked_actor
from shared.workshop import Workshop
from support import close


def test_an_episodes_return_is_minus_its_weighted_completion_time():
    check_env_specs(Workshop(4, 2, 3, seed=0, device="cpu"), break_when_any_done=True)
    steps = Workshop(8, 3, 1, seed=0, device="cpu").rollout(99, scheduling.at_random)[0]
    start, queues, cost = steps[0], [0, 0, 0], 0
    assert sorted(steps["job"].tolist()) == start["waiting"].nonzero()[:, 0].tolist()
    for job, machine in zip(steps["job"], steps["machine"], strict=True):
        assert start["durations"][job, machine] > 0
        queues[machine] += start["durations"][job, machine].item()
        cost += start["weights"][job].item() * queues[machine]
    close(steps["next", "reward"].sum(), -cost, 1e-5)


@pytest.mark.parametrize("fill", ["copy", "zeros"])
def test_the_networks_need_a_copy_in_place_of_padding(fill):
    actor, critic = scheduling.networks(3, 8)
    with torch.no_grad():
        steps = Workshop(6, 3, 1, 0, "cpu").rollout(14, actor, break_when_any_done=False)[0]
    steps["collector", "traj_ids"] = steps["next", "done"][:, 0].roll(1).cumsum(0)
    batch = split_trajectories(steps, prefix="collector")
    safe.GAE(gamma=1.0, lmbda=0.7, value_network=critic, fill=fill)(batch)
    out = safe.ClipPPOLoss(actor, critic, fill=fill)(batch)
    close(out["kl_approx"], 0)
    (out["loss_objective"] + out["loss_critic"]).backward()
    assert all(x.grad.isfinite().all() for x in actor.parameters()) == (fill == "copy")


def test_it_learns_and_its_checkpoint_is_exported(script):
    runtime = pytest.importorskip("onnxruntime")
    sizes = "--frames 3072 --frames-per-batch 512 --batch-size 256 --jobs 4 --width 8 --lr 0.03"
    lines = script(f"scheduling.py {sizes} --out run")
    at_random, heuristic, greedy = (float(line.split()[-1]) for line in lines[-3:])
    assert greedy > (at_random + heuristic) / 2

    lines = script("scheduling.py --evaluate run --export run/policy.onnx")
    assert "run/policy.onnx maps (durations, weights, backlog, waiting) to (job, machine)" in lines
    session = runtime.InferenceSession("run/policy.onnx")

    def shipped(state):
        feed = {each.name: state[each.name].numpy() for each in session.get_inputs()}
        job, machine = map(torch.from_numpy, session.run(None, feed))
        return state.update({"job": job, "machine": machine})

    found = scheduling.mean_return(Workshop(4, 3, 1000, 10_000, "cpu"), shipped)
    assert found == pytest.approx(greedy, abs=0.006)


def test_torch_exports_own_format(tmp_path):
    actor = masked_actor(torch.nn.Embedding(500, 6), safe.MaskedCategorical)
    env = gym_env("Taxi-v4", 5, seed=0)
    export(actor, env, tmp_path / "policy.pt2")
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        state = actor(env.reset())
    found = torch.export.load(tmp_path / "policy.pt2").module()(*(state[k] for k in actor.in_keys))
    torch.testing.assert_close(found, (state["action"],))


@pytest.mark.parametrize("path", ["policy.txt", "nowhere/policy.onnx"])
def test_a_file_that_cannot_be_exported_is_refused_before_training(path, script):
    with pytest.raises(SystemExit, match=r"^--export must be"):
        script("ppo.py --export", path)
