"""PPO on Taxi, with its action mask, on CartPole, or on a Gymnasium environment of your own."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

from gymnasium.spaces import Discrete
from tensordict.nn import TensorDictModule
from torch import nn

from shared.checkpoints import load_weights
from shared.envs import greedy_returns, gym_env, logit_count, mask_source
from shared.export import Exportable, export
from shared.loops import OnPolicySettings, train_on_policy
from shared.networks import masked_actor, network
from shared.run import Report, library, parse


@dataclass(kw_only=True)
class Settings(OnPolicySettings, Exportable):
    env: str = "Taxi-v4"
    frames: int = 200_000
    envs: int = 32
    frames_per_batch: int = 2048
    batch_size: int = 512
    lr: float = 0.01
    gamma: float = 0.95
    reward_scale: float = 0.1
    hidden: tuple[int, ...] = (64,)
    network: str | None = None
    """module:function. Given the observation spec and the number of outputs, it builds a network
    in place of the MLP."""
    gae_lambda: float = 0.9
    clip_epsilon: float = 0.2
    entropy_coeff: float = 0.05


CARTPOLE = Settings(
    env="CartPole-v1",
    frames=60_000,
    envs=16,
    batch_size=256,
    lr=2e-3,
    gamma=0.99,
    hidden=(64, 64),
    entropy_coeff=0.0,
)


def main(settings: Settings, rl: Any) -> None:
    env = gym_env(settings.env, settings.envs, settings.seed, settings.device)
    print(f"action mask: {mask_source(env)}")
    space = env.games[0].action_space
    logits = network(env, logit_count(env), settings.hidden, nn.Tanh, settings.network)
    values = network(env, 1, settings.hidden, nn.Tanh, settings.network)
    if isinstance(space, Discrete):
        actor = masked_actor(logits, rl.MaskedCategorical)
    elif settings.impl == "safe":
        nvec = space.nvec.ravel().tolist()
        actor = masked_actor(logits, rl.MaskedMultiCategorical, nvec=nvec)
    else:
        sys.exit(f"--impl torchrl has no masked distribution for {space}.")
    actor = actor.to(settings.device)
    critic = TensorDictModule(values, ["observation"], ["state_value"]).to(settings.device)

    estimator = rl.GAE(gamma=settings.gamma, lmbda=settings.gae_lambda, value_network=critic)
    loss = rl.ClipPPOLoss(
        actor,
        critic,
        clip_epsilon=settings.clip_epsilon,
        entropy_coeff=settings.entropy_coeff,
        normalize_advantage=True,
    )
    score = partial(greedy_returns, settings.env, actor, settings.device)
    if settings.evaluate:
        load_weights(loss, settings.evaluate)
    else:
        train_on_policy(env, actor, estimator, loss, settings, Report("ppo", settings, score))
    export(actor, env, settings.export)
    print(f"greedy return: {score().mean():.2f}")


if __name__ == "__main__":
    chosen = parse(Settings(), CARTPOLE)
    main(chosen, library(chosen.impl))
