"""Each algorithm lets BenchMARL build its policy and loss, and makes ours from their networks."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from benchmarl import algorithms
from tensordict import TensorDictBase
from tensordict.nn import TensorDictSequential
from torchrl import objectives
from torchrl.data import MultiCategorical, MultiOneHot
from torchrl.objectives import ValueEstimators

from ..data import MultiStep
from ..distributions import MaskedCategorical
from ..modules import EGreedyModule
from ..objectives import ClipPPOLoss, DDPGLoss, DiscreteSACLoss, DQNLoss, QMixerLoss, SACLoss
from ._dead_agents import find_masks

USUAL_MASK = "mask"


class _SafeAlgorithm(algorithms.Algorithm):
    """A subclass writes `_safe_loss`."""

    def __init__(
        self,
        *args: Any,
        agent_mask_key: str | None = USUAL_MASK,
        cooperative: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        for group in self.group_map:
            if isinstance(
                spec := self.action_spec[group, "action"], MultiCategorical | MultiOneHot
            ):
                raise NotImplementedError(
                    f"The group {group!r} has MultiDiscrete actions ({type(spec).__name__}), which "
                    "BenchMARL's algorithms cannot take. Number their combinations as one Discrete "
                    "action, or train outside BenchMARL with MaskedMultiCategorical."
                )
        self.cooperative = cooperative
        is_required = agent_mask_key not in (USUAL_MASK, None)
        self._masks = find_masks(self.experiment, agent_mask_key, is_required)

    def _get_loss(self, group: str, policy_for_loss: Any, continuous: bool) -> tuple[Any, bool]:
        stock, has_targets = super()._get_loss(group, policy_for_loss, continuous)
        ours = self._safe_loss(stock, group)
        ours.set_keys(**vars(stock.tensor_keys))
        ours.value_estimator.cooperative = self.cooperative
        ours.load_state_dict(stock.state_dict())
        mask = self._masks.get(group)
        ours.loss_mask_key = None if mask is None else mask.key
        if mask is not None and (group, "reward") not in self.experiment.test_env.reward_keys:
            # BenchMARL's copy for each agent would hide that the reward is the team's.
            ours.set_keys(reward="reward")
        return ours, has_targets

    def _safe_loss(self, stock: Any, group: str) -> Any:
        """Our counterpart of `stock`, on its networks."""
        raise NotImplementedError

    def _one_step_loss(self, kind: type, stock: Any, *networks: Any, **options: Any) -> Any:
        ours = kind(*networks, **options)
        ours.set_keys(**vars(stock.tensor_keys))
        ours.make_value_estimator(ValueEstimators.TD0, gamma=self.experiment_config.gamma)
        return ours

    def _get_policy_for_collection(self, policy_for_loss: Any, group: str, continuous: bool) -> Any:
        policy = super()._get_policy_for_collection(policy_for_loss, group, continuous)
        policy = self._exploring_safely(policy)
        if mask := self._masks.get(group):
            # A further module would change the keys in BenchMARL's checkpoints.
            keys = list(self.observation_spec[group].keys(True, True))
            policy.register_forward_pre_hook(partial(mask.clear_inputs, keys))
        return policy

    def _exploring_safely(self, policy: Any) -> Any:
        return policy

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        if mask := self._masks.get(group):
            batch = mask.cleared(batch)
        return super().process_batch(group, batch)


class _SafeActorCritic(_SafeAlgorithm):
    def _get_policy_for_loss(self, group: str, model_config: Any, continuous: bool) -> Any:
        policy = super()._get_policy_for_loss(group, model_config, continuous)
        if not continuous:
            sampler = policy[-1]
            sampler.distribution_class, sampler.distribution_kwargs = MaskedCategorical, {}
        return policy


class _SafeSac(_SafeActorCritic):
    def _safe_loss(self, stock: Any, group: str) -> Any:
        names = ["num_qvalue_nets", "loss_function", "delay_qvalue", "target_entropy"]
        names += ["alpha_init", "min_alpha", "max_alpha", "fixed_alpha"]
        options = {name: getattr(self, name) for name in names}
        kind: type = SACLoss
        if isinstance(stock, objectives.SACLoss):
            options |= {"action_spec": self.action_spec, "fill": "zeros"}
        else:
            kind = DiscreteSACLoss
            options |= {
                "action_space": stock.action_space,
                "num_actions": self.action_spec[group, "action"].space.n,
                "target_entropy_weight": self.discrete_target_entropy_weight,
            }
        # Building a loss draws critics, which are replaced. A seed should mean the same run.
        device = torch.device(self.device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return self._one_step_loss(
                kind, stock, stock.actor_network, stock.qvalue_network, **options
            )


class _SafeDdpg(_SafeAlgorithm):
    def _safe_loss(self, stock: Any, group: str) -> Any:
        options = {"delay_value": self.delay_value, "loss_function": self.loss_function}
        networks = stock.actor_network, stock.value_network
        return self._one_step_loss(DDPGLoss, stock, *networks, fill="zeros", **options)


class _SafePpo(_SafeActorCritic):
    def __init__(self, *args: Any, normalize_advantage: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.normalize_advantage = normalize_advantage

    def _safe_loss(self, stock: Any, group: str) -> Any:
        ours = ClipPPOLoss(
            stock.actor_network,
            stock.critic_network,
            loss_critic_type=stock.loss_critic_type,
            normalize_advantage=self.normalize_advantage,
            clip_epsilon=self.clip_epsilon,
            entropy_coeff=self.entropy_coef,
            critic_coeff=self.critic_coef,
        )
        ours.set_keys(**vars(stock.tensor_keys))  # the estimator looks for the critic's output
        gamma = self.experiment_config.gamma
        ours.make_value_estimator(ValueEstimators.GAE, gamma=gamma, lmbda=self.lmbda)
        return ours


class _SafeQLearning(_SafeAlgorithm):
    def __init__(
        self, *args: Any, double_dqn: bool = False, n_steps: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if not isinstance(n_steps, int) or n_steps < 1:
            raise ValueError(f"`n_steps` must be a positive integer, found {n_steps!r}.")
        if n_steps > 1 and self.model_config.is_rnn:
            raise ValueError(
                f"`n_steps` is {n_steps}, but BenchMARL's recurrent models would skip the steps "
                "in between when they remember. Set n_steps=1, or choose a model without memory."
            )
        self.double_dqn, self.n_steps = double_dqn, n_steps

    def _q_loss(self, kind: type, stock: Any, *networks: Any) -> Any:
        options = {"delay_value": self.delay_value, "loss_function": self.loss_function}
        options |= {"action_space": stock.action_space, "double_dqn": self.double_dqn}
        return self._one_step_loss(kind, stock, *networks, **options)

    def _exploring_safely(self, policy: Any) -> Any:
        *greedy, stock = policy
        ours = EGreedyModule(
            stock.spec,
            self.experiment_config.exploration_eps_init,
            self.experiment_config.exploration_eps_end,
            stock.annealing_num_steps,
            action_key=stock.action_key,
            action_mask_key=stock.action_mask_key,
            device=self.device,
        )
        return TensorDictSequential(*greedy, ours)

    def process_batch(self, group: str, batch: TensorDictBase) -> TensorDictBase:
        batch = super().process_batch(group, batch)
        if (
            self.action_mask_spec is not None
            and self.experiment_config.off_policy_init_random_frames
        ):
            # Random frames ignore the action mask. The move was played, so it has a value to learn.
            legal, action = batch.get((group, "action_mask")), batch.get((group, "action"))
            played = action.unsqueeze(-1) == torch.arange(legal.shape[-1], device=legal.device)
            batch.set((group, "action_mask"), legal.masked_fill(played & legal.any(-1, True), 1))
        return batch if self.n_steps == 1 else self._multi_step(group)(batch)

    def _multi_step(self, group: str) -> MultiStep:
        """An agent's own sum stops where it dies, and a team's goes on."""
        loss = self.get_loss_and_updater(group)[0]
        keys, options = loss.tensor_keys, {}
        if keys.reward != "reward":
            options = {"done_keys": [keys.done], "mask_key": loss.loss_mask_key}
        gamma = self.experiment_config.gamma
        return MultiStep(gamma, self.n_steps, reward_keys=[keys.reward], **options)


class _SafeMixing(_SafeQLearning):
    def _safe_loss(self, stock: Any, group: str) -> Any:
        return self._q_loss(QMixerLoss, stock, stock.local_value_network, stock.mixer_network)


# BenchMARL names a run after its algorithm's class.
class SafeMasac(_SafeSac, algorithms.Masac):
    """What `SafeMasacConfig` builds."""

    def get_discrete_value_module_coupled(self, group: str) -> Any:
        # BenchMARL makes this critic's spec on the default device, and TorchRL refuses any other.
        with torch.device(self.device):
            return super().get_discrete_value_module_coupled(group)


class SafeIsac(_SafeSac, algorithms.Isac):
    """What `SafeIsacConfig` builds."""


class SafeMappo(_SafePpo, algorithms.Mappo):
    """What `SafeMappoConfig` builds."""


class SafeIppo(_SafePpo, algorithms.Ippo):
    """What `SafeIppoConfig` builds."""


class SafeIql(_SafeQLearning, algorithms.Iql):
    """What `SafeIqlConfig` builds."""

    def _safe_loss(self, stock: Any, group: str) -> Any:
        return self._q_loss(DQNLoss, stock, stock.value_network)


class SafeVdn(_SafeMixing, algorithms.Vdn):
    """What `SafeVdnConfig` builds."""


class SafeQmix(_SafeMixing, algorithms.Qmix):
    """What `SafeQmixConfig` builds."""


class SafeMaddpg(_SafeDdpg, algorithms.Maddpg):
    """What `SafeMaddpgConfig` builds."""


class SafeIddpg(_SafeDdpg, algorithms.Iddpg):
    """What `SafeIddpgConfig` builds."""
