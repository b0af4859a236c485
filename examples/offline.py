"""Offline RL on Taxi: log a poor policy, then learn from the log by cloning, CQL or IQL."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import EnvBase
from torchrl.objectives import SoftUpdate

from shared.checkpoints import load_weights
from shared.envs import episode_returns, gym_env, logit_count, taxi_starts
from shared.export import Exportable, export
from shared.networks import masked_actor, network
from shared.run import Report, RunSettings, descend, library, parse


@dataclass(kw_only=True)
class Settings(RunSettings, Exportable):
    algorithm: Literal["bc", "cql", "iql"] = "cql"
    env: str = "Taxi-v4"
    frames: int = 800_000
    """How many logged steps to train on, repeats included."""
    checkpoint_every: int = 100_000
    evaluate_every: int = 400_000
    logged_frames: int = 50_000
    """The length of the log."""
    noise: float = 0.4
    """How often the logged policy takes a random legal action in place of the best one."""
    envs: int = 32
    batch_size: int = 1000
    updates_per_batch: int = 200
    """Updates between two evaluations."""
    lr: float = 0.05
    gamma: float = 0.95
    polyak: float = 0.9
    hidden: tuple[int, ...] = ()
    """Layer sizes. With none, the networks are tables over the states."""


def best_actions(env: EnvBase) -> torch.Tensor:
    """The shortest route from each state, by value iteration on Taxi's rules."""
    rules = env.games[0].unwrapped.P
    outcomes = np.array([[each[0] for each in state.values()] for state in rules.values()])
    _, later, reward, is_end = np.moveaxis(outcomes, -1, 0)
    q = np.zeros_like(reward)
    for _ in range(50):
        q = reward + (1 - is_end) * q.max(-1)[later.astype(int)]
    return torch.as_tensor(q.argmax(-1), device=env.device)


def write_log(env: EnvBase, settings: Settings) -> TensorDictBase:
    best = best_actions(env)

    def behave(state: TensorDictBase) -> TensorDictBase:
        random = torch.multinomial(state["action_mask"].float(), 1).squeeze(-1)
        errs = torch.rand(random.shape, device=env.device) < settings.noise
        return state.set("action", random.where(errs, best[state["observation"]]))

    length = -(-settings.logged_frames // settings.envs)
    log = env.rollout(length, behave, break_when_any_done=False).flatten()
    print(f"logged return: {log['next', 'episode_return'][log['next', 'done']].mean():.2f}")
    return log


def build(env: EnvBase, settings: Settings, rl: Any) -> tuple[Any, Any]:
    """The policy and its loss. Each loss finds the action mask through the policy."""
    actions, space = logit_count(env), {"action_space": "categorical"}

    def net(outputs: int) -> nn.Module:
        return network(env, outputs, settings.hidden, nn.ReLU).to(settings.device)

    if settings.algorithm == "cql":
        policy = rl.QValueActor(net(actions), action_mask_key="action_mask", **space)
        loss = rl.DiscreteCQLLoss(policy, **space)
    else:
        policy = masked_actor(net(actions), rl.MaskedCategorical)
        if settings.algorithm == "bc":
            return policy, rl.BCLoss(policy)
        q = TensorDictModule(net(actions), ["observation"], ["state_action_value"])
        value = TensorDictModule(net(1), ["observation"], ["state_value"])
        loss = rl.DiscreteIQLLoss(policy, q, value, expectile=0.9, loss_function="l2", **space)
    loss.make_value_estimator(gamma=settings.gamma)
    return policy, loss


def train(log: TensorDictBase, loss: Any, score: Any, settings: Settings) -> None:
    optimizer = torch.optim.Adam(loss.parameters(), settings.lr, fused=True)
    targets = None if settings.algorithm == "bc" else SoftUpdate(loss, eps=settings.polyak)
    report = Report(f"offline-{settings.algorithm}", settings, score)
    report.track(loss=loss, optimizer=optimizer)
    report.check([log], loss)
    while report.frames < settings.frames:
        for _ in range(settings.updates_per_batch):
            metrics = loss(log[torch.randint(len(log), (settings.batch_size,), device=log.device)])
            descend(metrics, optimizer)
            if targets is not None:
                targets.step()
        report.advance(settings.updates_per_batch * settings.batch_size, score().mean().item())
        report.end_batch(loss, metrics)
    report.save(loss)


def main(settings: Settings, rl: Any) -> None:
    if not settings.env.startswith("Taxi-v"):
        sys.exit(f"--env must be Taxi, whose rules the logged policy knows; found {settings.env}.")
    if (settings.algorithm, settings.impl) == ("bc", "torchrl"):
        sys.exit("--impl torchrl cannot clone index actions. Leave it out, or pick cql or iql.")
    env = gym_env(settings.env, settings.envs, settings.seed, settings.device)
    policy, loss = build(env, settings, rl)
    score = partial(episode_returns, taxi_starts(settings.env, settings.device), policy)
    if settings.evaluate:
        load_weights(loss, settings.evaluate)
    else:
        train(write_log(env, settings), loss, score, settings)
    print(f"greedy return: {score().mean():.2f}")
    export(policy, env, settings.export)


if __name__ == "__main__":
    chosen = parse(Settings(), Settings(algorithm="iql", lr=0.1), by=("algorithm",))
    main(chosen, library(chosen.impl))
