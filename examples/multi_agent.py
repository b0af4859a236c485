"""MAPPO or MASAC on Level-Based Foraging, whose rules say which moves each agent may make."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.modules import MLP

from shared.checkpoints import load_weights
from shared.envs import ForagingBatch, mean_return
from shared.loops import OffPolicySettings, OnPolicySettings, train_off_policy, train_on_policy
from shared.networks import masked_actor
from shared.run import Report, library, parse


@dataclass(kw_only=True)
class Settings(OnPolicySettings, OffPolicySettings):
    algorithm: Literal["mappo", "masac"] = "mappo"
    env: str = "Foraging-5x5-2p-1f-v3"
    frames: int = 48_000
    envs: int = 32
    frames_per_batch: int = 1600
    batch_size: int = 400
    lr: float = 2e-3
    gamma: float = 0.95
    hidden: tuple[int, ...] = (128, 128)
    updates_per_batch: int = 100
    """MASAC only."""
    alpha: float = 0.01
    """The weight of the entropy."""


MASAC = Settings(algorithm="masac", frames=32_000, batch_size=256, lr=1e-3, polyak=0.98)


class CentralCritic(nn.Module):
    """Gives each agent its values from every agent's observation, its own first."""

    def __init__(self, agents: int, features: int, outputs: int, hidden: tuple[int, ...]) -> None:
        super().__init__()
        self.net = MLP(agents * features, outputs, num_cells=hidden, activation_class=nn.ReLU)

    def forward(self, observation: torch.Tensor) -> torch.Tensor:
        views = [observation.roll(-shift, -2) for shift in range(observation.shape[-2])]
        return self.net(torch.cat(views, -1))


def share_with_agents(batch: TensorDictBase) -> TensorDictBase:
    """The SAC loss wants the team's reward and its end flags once for each agent."""
    step, agents = batch["next"], batch["next", "agents"]
    for key in ("reward", "done", "terminated"):
        agents[f"team_{key}"] = step[key].unsqueeze(-2).expand(*agents.shape, 1)
    return batch


def main(settings: Settings, rl: Any) -> None:
    env = ForagingBatch(settings.env, settings.envs, settings.seed, settings.device)
    _, agents, features = env.observation_spec["agents", "observation"].shape
    actions = env.full_action_spec["agents", "action"].n
    logits = MLP(features, actions, num_cells=settings.hidden, activation_class=nn.ReLU)
    actor = masked_actor(logits, rl.MaskedCategorical, "agents").to(settings.device)

    def critic(name: str, outputs: int) -> TensorDictModule:
        net = CentralCritic(agents, features, outputs, settings.hidden).to(settings.device)
        return TensorDictModule(net, [("agents", "observation")], [name])

    if settings.algorithm == "mappo":
        values = critic("state_value", 1)
        estimator = rl.MultiAgentGAE(gamma=settings.gamma, lmbda=0.9, value_network=values)
        loss = rl.MAPPOLoss(actor, values, entropy_coeff=settings.alpha)
    else:
        loss = rl.DiscreteSACLoss(
            actor,
            critic("action_value", actions),
            action_space="categorical",
            num_actions=actions,
            loss_function="l2",
            alpha_init=settings.alpha,
            fixed_alpha=True,
        )
        shared = {key: ("agents", f"team_{key}") for key in ("reward", "done", "terminated")}
        loss.set_keys(action=("agents", "action"), **shared)
        loss.make_value_estimator(gamma=settings.gamma)

    if settings.evaluate:
        load_weights(loss, settings.evaluate)
    elif settings.algorithm == "mappo":
        train_on_policy(env, actor, estimator, loss, settings, Report("mappo", settings))
    else:
        report = Report(settings.algorithm, settings)
        train_off_policy(env, actor, loss, settings, report, share_with_agents)

    def play_at_random(state: TensorDictBase) -> TensorDictBase:
        mask = state["agents", "action_mask"]
        return state.set(
            ("agents", "action"), rl.MaskedCategorical(mask.float(), mask=mask).sample()
        )

    trial = ForagingBatch(settings.env, 500, 10_000, settings.device)
    print(f"random legal return: {mean_return(trial, play_at_random):.2f}")
    print(f"sampled return: {mean_return(trial, actor, greedy=False):.2f}")
    print(f"greedy return: {mean_return(trial, actor):.2f}")


if __name__ == "__main__":
    chosen = parse(Settings(), MASAC, by=("algorithm",))
    main(chosen, library(chosen.impl))
