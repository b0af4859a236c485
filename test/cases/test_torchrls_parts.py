"""Padding stays out of the statistics where TorchRL's estimator or trainer meets our loss."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torchrl import collectors, objectives
from torchrl.data import LazyTensorStorage, SamplerWithoutReplacement, TensorDictReplayBuffer
from torchrl.envs import GymWrapper

import torchrl_safe as safe
from cases.builders import MASK, flags, lengths_mask, ppo, trained, transitions
from pipelines.games import Log, Solo
from support import assert_same, close, needs_new


@pytest.mark.parametrize("key", [MASK, "valid"], ids=["collector", "named"])
def test_torchrls_gae_is_masked_when_it_is_handed_to_our_loss(key):
    def with_stock_gae(library, **named):
        loss = ppo(library, functional=False, **named)
        options = {"gamma": 0.9, "lmbda": 0.8, "value_network": loss.critic_network}
        loss.make_value_estimator(objectives.value.GAE(**options, average_gae=True))
        return loss

    keep, data = lengths_mask(4, 2, 3), transitions(3, 4)
    data["next", "done"] = flags([[0, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0]])
    data["action_log_prob"] = -torch.rand(3, 4) - 0.5
    found = trained(with_stock_gae(safe, loss_mask_key=key), data.copy().set(key, keep))
    assert_same(found, trained(with_stock_gae(objectives), data[keep]), tol=1e-5)


@needs_new
@pytest.mark.filterwarnings("ignore:.*experimental/prototype")
def test_our_ppo_trainer_learns_from_padded_episodes_as_torchrls_does_from_the_steps():
    from torchrl.trainers.algorithms import PPOTrainer

    def weights_after_a_step(library, trainer, split_trajs):
        loss, game = ppo(library), Solo([["...x"], [".t"], ["....x"]], Log())
        env = GymWrapper(game, categorical_action_encoding=True)
        start = parameters_to_vector(loss.parameters())
        torch.manual_seed(0)
        trainer(
            collector=collectors.Collector(
                env, loss.actor_network, frames_per_batch=11, split_trajs=split_trajs
            ),
            loss_module=loss,
            optimizer=torch.optim.SGD(loss.parameters(), 0.1),
            total_frames=11,
            frame_skip=1,
            optim_steps_per_batch=1,
            num_epochs=1,
            progress_bar=False,
            enable_logging=False,
        ).train()
        assert not torch.equal(parameters_to_vector(loss.parameters()), start)
        return parameters_to_vector(loss.parameters())

    right = weights_after_a_step(objectives, PPOTrainer, split_trajs=False)
    close(weights_after_a_step(safe, safe.PPOTrainer, split_trajs=True), right, 1e-5)


@pytest.mark.filterwarnings("ignore:.*experimental/prototype")
def test_our_ppo_trainer_runs_the_estimator_that_it_is_given_before_it_fills_the_buffer():
    loss, game = ppo(safe, fill="zeros"), Solo([["...x"], [".t"]], Log())
    env, seen = GymWrapper(game, categorical_action_encoding=True), []
    gae = objectives.value.GAE(gamma=0.9, lmbda=0.9, value_network=loss.critic_network)
    gae.register_forward_hook(lambda module, *_: seen.append((type(module), module.fill)))
    buffer = TensorDictReplayBuffer(
        storage=LazyTensorStorage(6), sampler=SamplerWithoutReplacement(), batch_size=6
    )
    safe.PPOTrainer(
        collector=collectors.Collector(env, loss.actor_network, frames_per_batch=6),
        loss_module=loss,
        gae=gae,
        replay_buffer=buffer,
        optimizer=torch.optim.SGD(loss.parameters(), 0.1),
        total_frames=6,
        frame_skip=1,
        optim_steps_per_batch=1,
        num_epochs=1,
        progress_bar=False,
        enable_logging=False,
    ).train()
    assert seen == [(safe.GAE, "zeros")] and "advantage" in buffer[:]


@needs_new
@pytest.mark.filterwarnings("ignore:.*experimental/prototype")
def test_our_ppo_trainer_from_an_environment_gives_torchrls_weights():
    from torchrl.trainers.algorithms import PPOTrainer

    def trained_by(trainer, **options):
        networks, game = ppo(safe), Solo([["...x"], [".t"]], Log())
        torch.manual_seed(0)
        built = trainer.from_env(
            GymWrapper(game, categorical_action_encoding=True),
            actor=networks.actor_network,
            critic=networks.critic_network,
            total_frames=6,
            frames_per_batch=6,
            loss_kwargs={"entropy_coeff": 0.1} | options,
            progress_bar=False,
            enable_logging=False,
        )
        built.train()
        return built.loss_module

    ours, theirs = trained_by(safe.PPOTrainer, fill="copy"), trained_by(PPOTrainer)
    assert type(ours) is safe.ClipPPOLoss and ours.fill == "copy"
    close(*(parameters_to_vector(x.parameters()) for x in (ours, theirs)), 1e-6)
