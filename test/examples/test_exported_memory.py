"""`--export` in the recurrent and the offline example."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.envs import ExplorationType, set_exploration_type

from shared import export as exporting
from shared.envs import gym_env
from support import close, needs_new

pytestmark = needs_new


@pytest.fixture
def exported(monkeypatch):
    """The actor and the environment that a script exports."""
    found, export = [], exporting.export
    monkeypatch.setattr(exporting, "export", lambda *args: (found.extend(args[:2]), export(*args)))
    return found


def load(path):
    if path.endswith(".pt2"):
        return torch.export.load(path).module()
    session = pytest.importorskip("onnxruntime").InferenceSession(path)

    def run(*inputs):
        feed = {each.name: x.numpy() for each, x in zip(session.get_inputs(), inputs, strict=True)}
        return [torch.from_numpy(x) for x in session.run(None, feed)]

    return run


@pytest.mark.parametrize(("algorithm", "path"), [("ppo", "policy.onnx"), ("dqn", "policy.pt2")])
def test_the_state_goes_in_and_comes_out(algorithm, path, script, exported):
    if path.endswith(".onnx"):
        pytest.importorskip("onnxruntime")
    sizes = "--frames 64 --frames-per-batch 64 --batch-size 60 --envs 4 --updates-per-batch 1"
    lines = script(f"recurrent.py --algorithm {algorithm} {sizes} --out run --export {path}")
    inputs = "observation, recurrent_state, is_init, action_mask"
    assert lines[-1] == f"{path} maps ({inputs}) to (action, next_recurrent_state)"

    (actor, env), policy = exported, load(path)
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = env.rollout(12, actor, break_when_any_done=False)
    assert steps["is_init"][:, 1:].any()
    state = torch.full((4, 1, 32), 9.0)
    for step in steps.unbind(1):
        action, state = policy(step["observation"], state, step["is_init"], step["action_mask"])
        assert action.equal(step["action"])
        close(state, step["next", "recurrent_state"], 1e-5)


def test_offline(script, exported, monkeypatch):
    monkeypatch.setattr("shared.envs.taxi_starts", lambda name, _: gym_env(name, 2, seed=0))
    sizes = "--frames 60 --logged-frames 400 --envs 2 --batch-size 60 --updates-per-batch 1"
    script(f"offline.py {sizes} --out run --export policy.pt2")
    mask = torch.rand(50, 6) < 0.5
    state = TensorDict(observation=torch.randint(500, (50,)), action_mask=mask, batch_size=50)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        expected = exported[0](state.clone())["action"]
    assert load("policy.pt2")(state["observation"], mask)[0].equal(expected)


def test_torchrls_module_is_refused_before_training(script):
    with pytest.raises(SystemExit, match=r"^--export must be used with --impl safe"):
        script("recurrent.py --impl torchrl --export policy.pt2")


def test_a_run_of_torchrls_module_is_exported_through_ours(script):
    sizes = "--frames 64 --frames-per-batch 64 --batch-size 60 --envs 4"
    script(f"recurrent.py --impl torchrl {sizes} --out run")
    assert "maps" in script("recurrent.py --evaluate run --impl safe --export policy.pt2")[-1]
