"""A BenchMARL experiment: with action masks (Foraging), agents that die (zombies), or on VMAS."""

import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from benchmarl import algorithms
from benchmarl.environments import TaskClass, VmasTask, task_config_registry
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import MlpConfig
from tensordict import TensorDictBase
from torchrl.envs import ExplorationType, set_exploration_type
from vmas.simulator.environment import Environment

from benchmarl_tasks import ForagingTask
from shared.checkpoints import Replay, load_weights
from shared.run import Report, RunSettings, finite_total, parse
from torchrl_safe import benchmarl as safe


@dataclass(kw_only=True)
class Settings(RunSettings):
    algorithm: Literal[
        "mappo", "ippo", "masac", "isac", "iql", "vdn", "qmix", "maddpg", "iddpg"
    ] = "mappo"
    env: str = "Foraging-5x5-2p-1f-v3"
    """A Level-Based Foraging id, zombies, or the name of a VMAS task such as navigation."""
    continuous: bool = False
    """Take continuous actions where the task has both kinds, as MADDPG and IDDPG always do."""
    cooperative: bool = False
    """Let the agents share one reward and one return, which matters only among zombies."""
    frames: int = 45_000
    envs: int = 30
    frames_per_batch: int = 3000
    lr: float = 2e-3
    gamma: float = 0.9
    hidden: tuple[int, ...] = (64, 64)


ZOMBIES = Settings(env="zombies", frames=15_000, envs=5, frames_per_batch=1500, gamma=0.97)


def task_of(settings: Settings) -> TaskClass:
    if settings.env.startswith("Foraging"):
        return ForagingTask(settings.env, {})
    if settings.env == "zombies":
        rewards = {"team_reward": "sum" if settings.cooperative else None, "use_state": False}
        return task_config_registry["pettingzoo/zombies"].get_task(rewards)
    return VmasTask[settings.env.upper()].get_from_yaml()


def with_team_return(batch: TensorDictBase) -> TensorDictBase:
    """Where each agent has a return of its own, their mean is the team's."""
    each = batch.get(("next", "agents", "episode_reward"), None)
    team = batch["next", "episode_reward"] if each is None else each.mean(-2)
    return batch.copy().set(("next", "episode_return"), team)


class Recorder(Callback):
    def __init__(self, experiment: Experiment, report: Report) -> None:
        super().__init__()
        self.experiment, self.report = experiment, report

    def on_batch_collected(self, batch: TensorDictBase) -> None:
        self.report.check([batch], None)  # the plug-in rewrites the batch for its losses
        self.report.record(with_team_return(batch))

    def on_train_end(self, training_td: TensorDictBase, group: str) -> None:
        finite_total(training_td.mean())
        self.report.end_batch(self.experiment.losses["agents"], training_td)


def build(settings: Settings, folder: str) -> Experiment:
    name = f"{settings.algorithm.capitalize()}Config"
    chosen = getattr(safe, f"Safe{name}") if settings.impl == "safe" else getattr(algorithms, name)
    algorithm = chosen.get_from_yaml()
    if settings.impl == "safe":
        algorithm.cooperative = settings.cooperative
    elif settings.cooperative:
        sys.exit("--cooperative needs --impl safe: BenchMARL's own algorithms lack it.")
    if settings.algorithm.endswith("sac"):
        algorithm.alpha_init = 0.01  # the returns are about 1
    if settings.algorithm == "qmix":
        algorithm.mixing_embed_dim = 4  # with 32, the Q-values diverge on Foraging

    config = ExperimentConfig.get_from_yaml()
    config.sampling_device = config.train_device = config.buffer_device = settings.device
    config.max_n_frames = config.off_policy_memory_size = settings.frames
    config.lr, config.gamma, config.polyak_tau = settings.lr, settings.gamma, 0.02
    config.on_policy_n_envs_per_worker = config.off_policy_n_envs_per_worker = settings.envs
    config.on_policy_collected_frames_per_batch = settings.frames_per_batch
    config.off_policy_collected_frames_per_batch = settings.frames_per_batch
    config.on_policy_n_minibatch_iters, config.on_policy_minibatch_size = 8, 500
    config.off_policy_n_optimizer_steps = max(1, settings.frames_per_batch // 30)
    config.off_policy_train_batch_size = 256
    config.prefer_continuous_actions = settings.continuous
    config.evaluation = config.create_json = False
    config.loggers, config.save_folder = [], folder

    model = MlpConfig(
        num_cells=list(settings.hidden), layer_class=torch.nn.Linear, activation_class=torch.nn.ReLU
    )
    return Experiment(task_of(settings), algorithm, model, settings.seed, config)


def greedy_returns(experiment: Experiment) -> torch.Tensor:
    """Those of the first episode in each of some new environments."""
    shared_by_vmas = list(Environment.vmas_random_state)  # a new one reseeds those that train
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        steps = experiment.env_func().rollout(
            experiment.max_steps, experiment.policy, break_when_any_done=False
        )
    Environment.vmas_random_state[:] = shared_by_vmas
    steps = with_team_return(steps)["next"]
    first_end = steps["done"].byte().argmax(1, keepdim=True)
    return steps["episode_return"].gather(1, first_end)


def train(experiment: Experiment, settings: Settings) -> None:
    report = Report(settings.algorithm, settings, partial(greedy_returns, experiment))
    for group, loss in experiment.losses.items():
        parts = {"loss": loss, "replay": Replay(experiment.replay_buffers[group])}
        optimizers = experiment.optimizers[group]
        parts |= {"optimizer": optimizers["loss"]} if "loss" in optimizers else optimizers
        if not settings.algorithm.endswith(("ppo", "sac")):
            parts["exploration"] = experiment.group_policies[group][-1]
        report.track(**{f"{group}/{name}": part for name, part in parts.items()})
    experiment.total_frames = report.frames
    experiment.n_iters_performed = report.frames // settings.frames_per_batch
    experiment.callbacks.append(Recorder(experiment, report))
    experiment.run()
    report.save(experiment.losses["agents"])


def main(settings: Settings) -> None:
    with tempfile.TemporaryDirectory() as folder:
        experiment = build(settings, folder)
        if settings.evaluate:
            load_weights(experiment.losses["agents"], settings.evaluate)
        else:
            train(experiment, settings)
    print(f"greedy return: {greedy_returns(experiment).mean():.2f}")


if __name__ == "__main__":
    main(parse(Settings(), ZOMBIES))
