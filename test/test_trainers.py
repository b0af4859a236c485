"""The recipes of docs/trainers.md keep padding away from the weights."""

import re
from pathlib import Path

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch.nn.utils import parameters_to_vector
from torchrl import collectors, data, objectives
from torchrl.trainers import algorithms

import torchrl_safe as safe
from builders.networks import sampler
from support import MASK, NAN, needs_new
from torchrl_safe.envs import GymBatch

pytestmark = [needs_new, pytest.mark.filterwarnings("ignore:.*experimental/prototype")]
PAGE = (Path(__file__).parents[1] / "docs/trainers.md").read_text("utf-8")
(PPO,) = re.findall(r"```python\n(.*?)trainer = PPOTrainer(.*?)trainer.train\(\)", PAGE, re.S)
(HYDRA,) = re.findall(r"```yaml\n(.*?)```", PAGE, re.S)


def ppo(trainer):
    exec(f"{PPO[0]}trainer = build{PPO[1]}", names := {"build": trainer})
    return names["trainer"]


def sac():
    def table(name):
        return TensorDictModule(torch.nn.Embedding(500, 6), ["observation"], [name])

    masked = {"logits": "logits", "mask": "action_mask"}
    actor = sampler(table("logits"), safe.MaskedCategorical, masked)
    critic = table("action_value")
    loss = safe.DiscreteSACLoss(actor, critic, action_space="categorical", num_actions=6)
    return algorithms.SACTrainer(
        collector=collectors.Collector(GymBatch("Taxi-v4"), actor, frames_per_batch=64),
        loss_module=loss,
        replay_buffer=data.TensorDictReplayBuffer(
            storage=data.LazyTensorStorage(1000), batch_size=32
        ),
        target_net_updater=objectives.SoftUpdate(loss, tau=0.005),
        optimizer=torch.optim.Adam(loss.parameters(), 3e-4),
        total_frames=128,
        frame_skip=1,
        optim_steps_per_batch=4,
        enable_logging=False,
        progress_bar=False,
    )


def train(build, change=lambda batch: batch):
    """The weights after a seeded run, in which `change` gets each collected batch."""
    torch.manual_seed(0)
    trainer = build()
    parameters = list(trainer.loss_module.parameters())
    start = parameters_to_vector(parameters)
    trainer.collector.set_seed(0)
    trainer.collector.reset()
    trainer.register_op("batch_process", change)
    trainer.train()
    weights = parameters_to_vector(parameters)
    assert weights.isfinite().all()
    assert not torch.equal(weights, start)
    return weights


def padded_reward(value):
    def change(batch):
        batch["next", "reward"][~batch[MASK]] = value
        return batch

    return change


def test_a_padded_reward_changes_the_weights_only_under_torchrls_trainer():
    ours, theirs = lambda: ppo(safe.PPOTrainer), lambda: ppo(algorithms.PPOTrainer)
    weights = train(ours)
    assert torch.equal(train(ours, padded_reward(100)), weights)
    assert torch.equal(train(ours, padded_reward(NAN)), weights)
    assert not torch.equal(train(theirs, padded_reward(100)), train(theirs))


def test_hydra_builds_our_classes():
    instantiate = pytest.importorskip("hydra.utils").instantiate
    config = pytest.importorskip("omegaconf").OmegaConf.create(HYDRA)

    def build(loss_module, **others):
        loss = instantiate(config.loss, loss_module.actor_network, loss_module.critic_network)
        assert loss.loss_mask_key == MASK
        return instantiate(config.trainer, loss_module=loss, **others)

    weights = train(lambda: ppo(safe.PPOTrainer))
    assert torch.equal(train(lambda: ppo(build), padded_reward(NAN)), weights)


def test_sac_trains_with_an_action_mask_and_reads_no_padding():
    def pad_with(value):
        def change(batch):
            assert not batch["action_mask"].all()
            assert batch["action_mask"].gather(-1, batch["action"][..., None]).all()
            return padded_reward(value)(batch.set(MASK, torch.arange(64)[None] < 50))

        return change

    assert torch.equal(train(sac, pad_with(NAN)), train(sac, pad_with(0)))
