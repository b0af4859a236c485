"""A GRU learns to remember: by PPO on padded episodes, or by DQN on slices of a replay buffer."""

import sys
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import gymnasium
import numpy as np
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import Tensor, nn
from torchrl.collectors.utils import split_trajectories
from torchrl.data import SliceSampler
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules import set_recurrent_mode

from shared.checkpoints import load_weights
from shared.envs import episode_returns, gym_env, logit_count
from shared.export import Exportable, export
from shared.loops import OffPolicySettings, OnPolicySettings, train_off_policy, train_on_policy
from shared.networks import masked_actor, network
from shared.run import Report, library, parse

TRAJECTORY = ("collector", "traj_ids")


class Doors(gymnasium.Env):
    """A sign names one of four doors. They lie at the end of a corridor, and the right one pays 1.

    In the corridor the agent may walk one cell or run two. At its end one wrong door is locked.
    So the best return is 1, and without memory it is 1/3.
    """

    CORRIDOR, AT_THE_DOORS = 4, 5  # the observations after the signs
    WALK, RUN = 4, 5  # the actions after the doors
    observation_space = action_space = gymnasium.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.right, self.locked = self.np_random.permutation(4)[:2]
        self.cells = self.np_random.integers(3, 9)
        return self.right, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        if action < self.WALK:
            return self.AT_THE_DOORS, float(action == self.right), True, False, {}
        self.cells -= 2 if action == self.RUN else 1
        return self.CORRIDOR if self.cells else self.AT_THE_DOORS, 0.0, False, False, {}

    def action_masks(self) -> np.ndarray:
        doors = (np.arange(4) != self.locked) & (self.cells == 0)
        return np.append(doors, [self.cells >= 1, self.cells >= 2])


gymnasium.register("Doors-v0", Doors)


@dataclass(kw_only=True)
class Settings(OnPolicySettings, OffPolicySettings, Exportable):
    algorithm: Literal["ppo", "dqn"] = "ppo"
    env: str = "Doors-v0"
    frames: int = 20_000
    envs: int = 32
    frames_per_batch: int = 1024
    batch_size: int = 512
    lr: float = 0.005
    gamma: float = 0.95
    features: int = 32
    """The size of the GRU's state."""
    memory: bool = True
    """With --no-memory, a plain layer takes the GRU's place."""
    updates_per_batch: int = 20
    polyak: float = 0.9
    slice_len: int = 10
    """The most steps in one of DQN's slices."""
    n_steps: int = 3
    """The most rewards in one of DQN's targets."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.algorithm == "dqn" and self.batch_size % self.slice_len:
            sys.exit(f"--batch-size must be a multiple of --slice-len, found {self.batch_size}.")
        if self.export and self.memory and self.impl == "torchrl":
            sys.exit("--export must be used with --impl safe: TorchRL's GRU fixes the batch size.")


def environment(settings: Settings, count: int, seed: int, gru: Any) -> TransformedEnv:
    """It marks the start of each episode, and carries the GRU's state from step to step."""
    env = gym_env(settings.env, count, seed, settings.device)
    return env.append_transform(InitTracker()).append_transform(gru.make_tensordict_primer())


def main(settings: Settings, rl: Any) -> None:
    size = settings.features
    gru = rl.GRUModule(size, size, in_key="embedding", out_key="features")
    env = environment(settings, settings.envs, settings.seed, gru)
    if not isinstance(space := env.games[0].action_space, gymnasium.spaces.Discrete):
        sys.exit(f"--env needs Discrete actions, found {space}.")
    trunk = TensorDictSequential(
        TensorDictModule(network(env, size, (size,), nn.Tanh), ["observation"], ["embedding"]),
        gru if settings.memory else TensorDictModule(nn.Tanh(), ["embedding"], ["features"]),
    )

    def head(outputs: int, key: str) -> TensorDictSequential:
        last = TensorDictModule(nn.Linear(size, outputs), ["features"], [key])
        return TensorDictSequential(trunk, last).to(settings.device)

    if settings.algorithm == "ppo":
        actor = masked_actor(head(logit_count(env), "logits"), rl.MaskedCategorical)
        critic = head(1, "state_value")
        estimate = rl.GAE(gamma=settings.gamma, lmbda=0.9, value_network=critic)
        if settings.impl == "torchrl":  # its estimator must be told that the critic is recurrent
            estimate = rl.GAE(
                gamma=settings.gamma, lmbda=0.9, value_network=critic, deactivate_vmap=True
            )
            estimate = set_recurrent_mode(True)(estimate.__call__)
        loss = rl.ClipPPOLoss(actor, critic, normalize_advantage=True)
        pad = partial(split_trajectories, trajectory_key=TRAJECTORY, prefix="collector")
        train = partial(train_on_policy, env, actor, estimate, prepare=pad, keep_rows=True)
    else:
        masked = {"action_mask_key": "action_mask"}
        q_values = head(logit_count(env), "action_value")
        actor = rl.QValueActor(q_values, action_space="categorical", **masked)
        loss = rl.DQNLoss(actor, action_space="categorical", double_dqn=True)
        loss.make_value_estimator(gamma=settings.gamma)
        explore = rl.EGreedyModule(env.action_spec, annealing_num_steps=settings.frames, **masked)
        warnings.filterwarnings("ignore", "SliceSampler returned a short")  # as episodes are
        train = partial(
            train_off_policy,
            env,
            TensorDictSequential(actor, explore.to(settings.device)),
            prepare=rl.MultiStep(settings.gamma, settings.n_steps),
            exploration=explore,
            sampler=SliceSampler(
                slice_len=settings.slice_len, traj_key=TRAJECTORY, strict_length=False
            ),
        )

    def score(games: int = 50) -> Tensor:
        return episode_returns(environment(settings, games, 10_000, gru), actor)

    if settings.evaluate:
        load_weights(loss, settings.evaluate)
    else:
        train(loss, settings, Report(f"recurrent-{settings.algorithm}", settings, score))
    print(f"greedy return: {score(500).mean():.2f}")
    export(actor, env, settings.export)


if __name__ == "__main__":
    chosen = parse(Settings(), Settings(algorithm="dqn", batch_size=320), by=("algorithm",))
    main(chosen, library(chosen.impl))
