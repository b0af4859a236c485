"""The smallest BenchMARL experiments that still collect and train."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("benchmarl")

from benchmarl import algorithms
from benchmarl.experiment import Callback, Experiment, ExperimentConfig
from benchmarl.models import GruConfig, MlpConfig

from benchmarl_tasks import ForagingTask
from torchrl_safe import benchmarl as plug_in

NAMES = ["masac", "isac", "mappo", "ippo", "iql", "vdn", "qmix"]
CONTINUOUS_NAMES = ["masac", "isac", "maddpg", "iddpg"]
every_algorithm = pytest.mark.parametrize("name", NAMES)
FORAGING = ForagingTask("Foraging-5x5-2p-1f-v3", {})


def ours(name, **settings):
    return replace(getattr(plug_in, f"Safe{name.capitalize()}Config").get_from_yaml(), **settings)


def theirs(name, **settings):
    return replace(getattr(algorithms, f"{name.capitalize()}Config").get_from_yaml(), **settings)


def experiment(
    algorithm, folder, task=FORAGING, model="mlp", envs=2, frames=20, build=Experiment, **settings
):
    """Two batches of `frames`, with two updates after each."""
    small = {"loggers": [], "evaluation": False, "create_json": False, "save_folder": str(folder)}
    small |= {"max_n_frames": 2 * frames, "lr": 0.01, "prefer_continuous_actions": False}
    small |= {"on_policy_n_minibatch_iters": 2, "on_policy_minibatch_size": frames}
    small |= {"off_policy_n_optimizer_steps": 2, "off_policy_train_batch_size": frames}
    small |= {"off_policy_memory_size": 2 * frames, "exploration_eps_end": 0.5}
    for kind in ("on_policy", "off_policy"):
        small |= {f"{kind}_collected_frames_per_batch": frames, f"{kind}_n_envs_per_worker": envs}
    config = replace(ExperimentConfig.get_from_yaml(), **small | settings)
    if model == "gru":
        network = replace(GruConfig.get_from_yaml(), hidden_size=8, mlp_num_cells=[])
    else:
        network = replace(MlpConfig.get_from_yaml(), num_cells=[8])
    return build(task, algorithm, network, 0, config)


class Witness(Callback):
    def __init__(self):
        super().__init__()
        self.batches, self.losses = [], []

    def on_batch_collected(self, batch):
        self.batches.append(batch.clone())

    def on_train_end(self, training_td, group):
        self.losses.append(training_td)


def trained(run, *callbacks):
    witness = Witness()
    run.callbacks += [*callbacks, witness]
    run.run()
    return witness


def weights(run):
    return torch.cat([p.detach().flatten() for x in run.losses.values() for p in x.parameters()])


def loss_input(run, batch, group="agents"):
    batch = run.algorithm.process_batch(group, batch.clone())
    return batch if run.algorithm.has_rnn else batch.flatten()
