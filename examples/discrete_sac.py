"""Discrete SAC on Taxi, with its action mask, on CartPole, or on an environment of your own."""

import math
import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

from gymnasium.spaces import Discrete
from tensordict.nn import TensorDictModule
from torch import nn

from shared.checkpoints import load_weights
from shared.envs import greedy_returns, gym_env, lacks_mask, logit_count, mask_source
from shared.export import Exportable, export
from shared.loops import OffPolicySettings, train_off_policy
from shared.networks import masked_actor, network
from shared.run import Report, library, parse


@dataclass(kw_only=True)
class Settings(OffPolicySettings, Exportable):
    env: str = "Taxi-v4"
    frames: int = 56_000
    envs: int = 16
    frames_per_batch: int = 800
    updates_per_batch: int = 50
    batch_size: int = 512
    lr: float = 0.03
    gamma: float = 0.95
    polyak: float = 0.9
    hidden: tuple[int, ...] = ()
    """Layer sizes. With none, the networks are tables over the states."""
    network: str | None = None
    """module:function. Given the observation spec and the number of outputs, it builds a network
    in place of the MLP."""
    alpha: float = 0.1
    target_entropy_weight: float | None = None
    """Tune alpha towards this share of the largest entropy. Without it, alpha stays fixed."""
    neg_inf: float = -math.inf
    """The distribution's `neg_inf`. TorchRL's loss is NaN on a masked batch unless it is finite."""


# The settings of TorchRL's own discrete SAC example.
CARTPOLE = Settings(
    env="CartPole-v1",
    frames=25_000,
    envs=1,
    random_frames=1000,
    frames_per_batch=500,
    updates_per_batch=500,
    batch_size=256,
    lr=3e-4,
    gamma=0.99,
    polyak=0.995,
    hidden=(256, 256),
    alpha=1.0,
    target_entropy_weight=0.2,
)


def main(settings: Settings, rl: Any) -> None:
    env = gym_env(settings.env, settings.envs, settings.seed, settings.device)
    if not isinstance(space := env.games[0].action_space, Discrete):
        sys.exit(f"SAC needs a Q-value for each action, so use ppo.py for {space}.")
    print(f"action mask: {mask_source(env)}")
    actions = logit_count(env)
    logits = network(env, actions, settings.hidden, nn.ReLU, settings.network)
    q_values = network(env, actions, settings.hidden, nn.ReLU, settings.network)
    actor = masked_actor(logits, rl.MaskedCategorical, neg_inf=settings.neg_inf).to(settings.device)
    critic = TensorDictModule(q_values, ["observation"], ["action_value"]).to(settings.device)

    loss = rl.DiscreteSACLoss(
        actor,
        critic,
        action_space="categorical",
        num_actions=actions,
        loss_function="l2",
        alpha_init=settings.alpha,
        fixed_alpha=settings.target_entropy_weight is None,
        target_entropy_weight=settings.target_entropy_weight or 0.0,
    )
    loss.make_value_estimator(gamma=settings.gamma)
    score = partial(greedy_returns, settings.env, actor, settings.device)
    if settings.evaluate:
        load_weights(loss, settings.evaluate)
    else:
        env.games[0].reset()  # part of the random stream on which the stored curves were drawn
        random_frames = settings.random_frames if lacks_mask(env) else 0
        report = Report("sac", settings, score)
        train_off_policy(env, actor, loss, settings, report, init_random_frames=random_frames)
    export(actor, env, settings.export)
    print(f"greedy return: {score().mean():.2f}")


if __name__ == "__main__":
    chosen = parse(Settings(), CARTPOLE)
    main(chosen, library(chosen.impl))
