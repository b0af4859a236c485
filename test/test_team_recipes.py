"""The manual's recipes for teams and for sets of units, put to the uses that it describes."""

import re
from pathlib import Path

import gymnasium
import numpy as np
import pettingzoo
import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import PettingZooWrapper

import torchrl_safe as safe
from builders.batches import outcome
from builders.networks import sampler
from builders.q_learning import build_qmix
from support import FEATURES, MASK, close
from torchrl_safe.testing import assert_no_leak


def recipe(page, name):
    text = (Path(__file__).parents[1] / "docs" / page).read_text("utf-8")
    (code,) = [x for x in re.findall(r"```python\n(.*?)```", text, re.S) if f"class {name}" in x]
    exec(code, names := {})
    return names[name]


class CutShort(pettingzoo.ParallelEnv):
    """It is truncated after two steps. Only action 0 is ever legal."""

    metadata, possible_agents = {}, ["agents_0", "agents_1", "agents_2"]

    def observation_space(self, agent):
        box, mask = gymnasium.spaces.Box(0, 9, (FEATURES,)), gymnasium.spaces.MultiBinary(4)
        return gymnasium.spaces.Dict(observation=box, action_mask=mask)

    def action_space(self, agent):
        return gymnasium.spaces.Discrete(4)

    def each(self, make):
        return {agent: make() for agent in self.possible_agents}

    def view(self):
        observation = np.full(FEATURES, self.time, np.float32)
        return {"observation": observation, "action_mask": np.int8([1, 0, 0, 0])}

    def reset(self, seed=None, options=None):
        self.time, self.agents = 0, list(self.possible_agents)
        return self.each(self.view), self.each(dict)

    def step(self, actions):
        self.time += 1
        self.agents = self.agents if self.time < 2 else []
        return tuple(map(self.each, (self.view, float, bool, lambda: self.time == 2, dict)))


@pytest.mark.filterwarnings("ignore:PettingZoo in TorchRL is tested")
@pytest.mark.parametrize("is_cured", [True, False])
def test_qmix_bootstraps_from_legal_actions_at_a_truncation(is_cured):
    game = recipe("multi-agent.md", "KeepTruncated")(CutShort()) if is_cured else CutShort()
    steps = PettingZooWrapper(game, use_mask=True).rollout(4, break_when_any_done=False)
    assert steps["next", "truncated"].flatten().tolist() == [False, True] * 2
    for step in (steps, steps["next"]):
        step["agents", "observation"] = step["agents", "observation", "observation"]
    steps["next", "reward"] = torch.zeros(4, 1)
    loss = build_qmix(safe, "vdn", loss_mask_key=("agents", "mask"))
    before = loss(steps.copy())["loss"]
    loss.target_local_value_network_params["module", "0", "module", "2", "bias"].data[1:] += 100
    assert torch.equal(loss(steps.copy())["loss"], before) == is_cured


def sets(*shape):
    present = torch.rand(*shape, 5) < 0.4
    return TensorDict(units=torch.randn(*shape, 5, 6), present=present, batch_size=shape)


def test_the_pointer_gives_on_a_padded_set_what_it_gives_on_the_units_alone():
    net, data = recipe("unit-sets.md", "Pointer")(6).eval(), sets(8)
    logits, value = net(data["units"], data["present"])
    for row in data["present"].any(-1).nonzero()[:, 0]:
        present = data["present"][row]
        alone = net(data["units"][row, present], present[present])
        close(logits[row, present], alone[0], 1e-5)
        close(value[row], alone[1], 1e-5)


def test_the_pointer_under_ppo_with_padded_steps():
    net = recipe("unit-sets.md", "Pointer")(6)
    net.norm.eval()
    inputs, masked = ["units", "present"], {"logits": "logits", "mask": "present"}
    actor = sampler(TensorDictModule(net, inputs, ["logits", "_"]), safe.MaskedCategorical, masked)
    loss = safe.ClipPPOLoss(actor, TensorDictModule(net, inputs, ["_", "state_value"]))
    loss.make_value_estimator()
    data = sets(2, 4).set("next", sets(2, 4).update(outcome((2, 4))))
    with torch.no_grad():
        actor(data.set(MASK, (torch.arange(4) < 3).expand(2, 4)))
    before = loss(data.copy())["loss_critic"]
    assert net.norm.count == 0
    net.norm.train()(data["units"] + 1, data["present"])
    net.norm.eval()
    assert loss(data.copy())["loss_critic"] != before
    assert_no_leak(loss, data, MASK)
