"""A game with a death, in TorchRL's PettingZoo wrapper: its numbers, ours and the right ones."""

import warnings

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torchrl import objectives
from torchrl.envs import PettingZooWrapper
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import value

import torchrl_safe

GROUP = "agent"
LIVES = {"agent_0": 6, "agent_1": 2}
NAMES = ("reward", "done", "terminated", "value", "advantage", "value_target")
KEYS = {name: (GROUP, name) for name in NAMES}


class Game(ParallelEnv):
    """Each agent earns 1 for each step of its life."""

    def __init__(self) -> None:
        self.possible_agents = list(LIVES)

    def observation_space(self, agent: str) -> spaces.Space:
        return spaces.Box(0, 6, (1,))

    def action_space(self, agent: str) -> spaces.Space:
        return spaces.Discrete(2)

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, ...]:
        self.agents, self.time = list(LIVES), 0
        return self.for_all(np.zeros(1, np.float32)), self.for_all({})

    def step(self, actions: dict) -> tuple[dict, ...]:
        self.time += 1
        seen, rewards = self.for_all(np.full(1, self.time, np.float32)), self.for_all(1.0)
        dies = {agent: self.time == LIVES[agent] for agent in self.agents}
        outcome = seen, rewards, dies, self.for_all(False), self.for_all({})
        self.agents = [agent for agent in self.agents if not dies[agent]]
        return outcome

    def for_all(self, entry: object) -> dict:
        return dict.fromkeys(self.agents, entry)


def zeros(name: str, size: int) -> TensorDictModule:
    layer = torch.nn.Linear(1, size)
    for weight in layer.parameters():
        torch.nn.init.zeros_(weight)
    return TensorDictModule(layer, [(GROUP, "observation")], [(GROUP, name)])


def six_steps(estimator: type, **wrapping: bool) -> TensorDictBase:
    """A rollout. The values are 0 and nothing is discounted, so each advantage is a return."""
    env = PettingZooWrapper(Game(), use_mask=True, **wrapping)
    with torch.no_grad():
        batch = env.rollout(6, actor, break_when_any_done=False)
    gae = estimator(gamma=1.0, lmbda=1.0, value_network=critic)
    gae.set_keys(**KEYS)
    return gae(batch)


def first_agents_returns(estimator: type) -> list[int]:
    return six_steps(estimator)[GROUP, "advantage"][:, 0, 0].int().tolist()


def ppo_objective(estimator: type, kind: type, is_told: bool) -> float:
    """Before any update, that is the mean advantage."""
    loss = kind(actor, critic, normalize_advantage=is_told)
    loss.set_keys(action=(GROUP, "action"), **KEYS)
    if is_told:
        loss.loss_mask_key = (GROUP, "mask")
    return -loss(six_steps(estimator, done_on_any=False))["loss_objective"].item()


def show(title: str, theirs: object, ours: object, right: object) -> None:
    print(f"{title}\n  torchrl       {theirs}\n  torchrl_safe  {ours}\n  right         {right}")


warnings.filterwarnings("ignore", module="torchrl")  # of PettingZoo's version, and of the agents
critic = zeros("value", 1)
actor = ProbabilisticActor(
    zeros("logits", 2),
    in_keys=[(GROUP, "logits")],
    out_keys=[(GROUP, "action")],
    distribution_class=torch.distributions.Categorical,
    return_log_prob=True,
)
libraries = (value.GAE, objectives.ClipPPOLoss), (torchrl_safe.GAE, torchrl_safe.ClipPPOLoss)

show(
    "The wrapper resets the game at each death. The survivor's returns, under its own `done`:",
    *[first_agents_returns(estimator) for estimator, _ in libraries],
    right=[2, 1] * 3,
)
of_the_living = [steps for life in LIVES.values() for steps in range(life, 0, -1)]
show(
    "With done_on_any=False the game goes on. The mean advantage that PPO maximises:",
    *[f"{ppo_objective(*library, is_told=False):.2f}" for library in libraries],
    right=f"{np.mean(of_the_living):.2f}",
)
show(
    "The same with the agents' mask as `loss_mask_key`, and the advantages normalised:",
    *[f"{abs(ppo_objective(*library, is_told=True)):.2f}" for library in libraries],
    right="0.00",
)
