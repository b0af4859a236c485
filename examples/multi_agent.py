"""MAPPO, MASAC or QMIX on Level-Based Foraging, whose rules say which moves an agent may make.

Nobody dies here, so the agents share their return as it is. smax.py is for teams with deaths.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.envs import EnvBase
from torchrl.modules import MLP, QMixer, QValueModule

from shared.checkpoints import load_weights
from shared.envs import episode_returns, mean_return
from shared.export import Exportable, export
from shared.games import foraging_env
from shared.loops import OffPolicySettings, OnPolicySettings, train_off_policy, train_on_policy
from shared.networks import masked_actor
from shared.run import Report, library, parse


@dataclass(kw_only=True)
class Settings(OnPolicySettings, OffPolicySettings, Exportable):
    algorithm: Literal["mappo", "masac", "qmix"] = "mappo"
    env: str = "Foraging-5x5-2p-1f-v3"
    frames: int = 48_000
    envs: int = 32
    frames_per_batch: int = 1600
    batch_size: int = 400
    lr: float = 2e-3
    gamma: float = 0.95
    hidden: tuple[int, ...] = (128, 128)
    updates_per_batch: int = 100
    """MASAC and QMIX only."""
    alpha: float = 0.01
    """The weight of the entropy."""


MASAC = Settings(algorithm="masac", frames=32_000, batch_size=256, lr=1e-3, polyak=0.98)
QMIX = replace(MASAC, algorithm="qmix", frames=40_000, updates_per_batch=80, lr=2e-3, gamma=0.9)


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


def qmix(net: nn.Module, env: EnvBase, settings: Settings, rl: Any) -> tuple[Any, Any]:
    """The greedy policy and its loss. The mixer's state is every agent's observation."""
    observation, values, chosen, action, mask = (
        ("agents", key)
        for key in ("observation", "action_value", "chosen_action_value", "action", "action_mask")
    )
    choose = QValueModule(
        "categorical", values, action_mask_key=mask, out_keys=[action, values, chosen]
    )
    policy = TensorDictSequential(TensorDictModule(net, [observation], [values]), choose)
    state = env.observation_spec[observation].shape[1:]
    # A wide mixer multiplies the overestimates of the Q-values, and here they then diverge.
    mixer = QMixer(state, mixing_embed_dim=4, n_agents=state[0], device=settings.device)
    mix = TensorDictModule(mixer, [chosen, observation], ["chosen_action_value"])
    loss = rl.QMixerLoss(policy, mix, action_space="categorical")
    loss.make_value_estimator(gamma=settings.gamma)
    # The training loop descends on the outputs whose names start with "loss_".
    return policy, loss


def main(settings: Settings, rl: Any) -> None:
    env = foraging_env(settings.env, settings.envs, settings.seed, settings.device)
    _, agents, features = env.observation_spec["agents", "observation"].shape
    actions = env.full_action_spec["agents", "action"].n
    net = MLP(features, actions, num_cells=settings.hidden, activation_class=nn.ReLU)
    actor = masked_actor(net, rl.MaskedCategorical, "agents").to(settings.device)

    def critic(name: str, outputs: int) -> TensorDictModule:
        net = CentralCritic(agents, features, outputs, settings.hidden).to(settings.device)
        return TensorDictModule(net, [("agents", "observation")], [name])

    if settings.algorithm == "mappo":
        values = critic("state_value", 1)
        estimator = rl.MultiAgentGAE(gamma=settings.gamma, lmbda=0.9, value_network=values)
        loss = rl.MAPPOLoss(actor, values, entropy_coeff=settings.alpha)
    elif settings.algorithm == "qmix":
        actor, loss = qmix(net, env, settings, rl)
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

    def score() -> torch.Tensor:
        return episode_returns(foraging_env(settings.env, 50, 10_000, settings.device), actor)

    if settings.evaluate:
        load_weights(loss, settings.evaluate)
    elif settings.algorithm == "mappo":
        train_on_policy(env, actor, estimator, loss, settings, Report("mappo", settings, score))
    elif settings.algorithm == "qmix":
        explore = rl.EGreedyModule(
            env.full_action_spec_unbatched["agents", "action"],
            eps_end=0.05,
            annealing_num_steps=settings.frames // 2,
            action_key=("agents", "action"),
            action_mask_key=("agents", "action_mask"),
            device=settings.device,
        )
        explorer, report = TensorDictSequential(actor, explore), Report("qmix", settings, score)
        train_off_policy(env, explorer, loss, settings, report, exploration=explore)
    else:
        report = Report(settings.algorithm, settings, score)
        train_off_policy(env, actor, loss, settings, report, share_with_agents)
    export(actor, env, settings.export)

    def play_at_random(state: TensorDictBase) -> TensorDictBase:
        mask = state["agents", "action_mask"]
        return state.set(
            ("agents", "action"), rl.MaskedCategorical(mask.float(), mask=mask).sample()
        )

    trial = foraging_env(settings.env, 500, 10_000, settings.device)
    print(f"random legal return: {mean_return(trial, play_at_random):.2f}")
    if settings.algorithm != "qmix":
        print(f"sampled return: {mean_return(trial, actor, greedy=False):.2f}")
    print(f"greedy return: {mean_return(trial, actor):.2f}")


if __name__ == "__main__":
    chosen = parse(Settings(), MASAC, QMIX, by=("algorithm",))
    main(chosen, library(chosen.impl))
