"""BenchMARL's MASAC, ISAC, MAPPO and IPPO, with our distribution and losses.

Each config goes wherever BenchMARL's own does, and takes the same settings.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torchrl.objectives import ValueEstimators

try:
    from benchmarl import algorithms
except ImportError as error:
    raise ImportError(
        "torchrl_safe.benchmarl needs BenchMARL: install torchrl_safe with its [benchmarl] extra."
    ) from error

from .distributions import MaskedCategorical
from .objectives import ClipPPOLoss, DiscreteSACLoss

__all__ = ["SafeIppoConfig", "SafeIsacConfig", "SafeMappoConfig", "SafeMasacConfig"]


class _SafeAlgorithm(algorithms.Algorithm):
    """Lets BenchMARL build its policy and loss, and makes ours from their networks."""

    def _get_policy_for_loss(self, group: str, model_config: Any, continuous: bool) -> Any:
        policy = super()._get_policy_for_loss(group, model_config, continuous)
        if not continuous:
            sampler = policy[-1]
            sampler.distribution_class, sampler.distribution_kwargs = MaskedCategorical, {}
        return policy

    def _taking_over(self, stock: Any, ours: Any) -> Any:
        ours.set_keys(**vars(stock.tensor_keys))
        ours.load_state_dict(stock.state_dict())
        return ours


class _SafeSac(_SafeAlgorithm):
    def _get_loss(self, group: str, policy_for_loss: Any, continuous: bool) -> tuple[Any, bool]:
        stock, has_targets = super()._get_loss(group, policy_for_loss, continuous)
        if continuous:
            return stock, has_targets
        shared = ("num_qvalue_nets", "loss_function", "delay_qvalue", "target_entropy")
        alpha = ("alpha_init", "min_alpha", "max_alpha", "fixed_alpha")
        # Building a loss draws critics, which are replaced. A seed should mean the same run.
        device = torch.device(self.device)
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            ours = DiscreteSACLoss(
                stock.actor_network,
                stock.qvalue_network,
                action_space=stock.action_space,
                num_actions=self.action_spec[group, "action"].space.n,
                target_entropy_weight=self.discrete_target_entropy_weight,
                **{name: getattr(self, name) for name in shared + alpha},
            )
        ours.make_value_estimator(ValueEstimators.TD0, gamma=self.experiment_config.gamma)
        return self._taking_over(stock, ours), has_targets


class _SafePpo(_SafeAlgorithm):
    def _get_loss(self, group: str, policy_for_loss: Any, continuous: bool) -> tuple[Any, bool]:
        stock, has_targets = super()._get_loss(group, policy_for_loss, continuous)
        ours = ClipPPOLoss(
            stock.actor_network,
            stock.critic_network,
            loss_critic_type=stock.loss_critic_type,
            normalize_advantage=stock.normalize_advantage,
            clip_epsilon=self.clip_epsilon,
            entropy_coeff=self.entropy_coef,
            critic_coeff=self.critic_coef,
        )
        ours.set_keys(**vars(stock.tensor_keys))
        gamma = self.experiment_config.gamma
        ours.make_value_estimator(ValueEstimators.GAE, gamma=gamma, lmbda=self.lmbda)
        return self._taking_over(stock, ours), has_targets


# BenchMARL names a run after its algorithm's class, so these have no underscore.
class SafeMasac(_SafeSac, algorithms.Masac):
    pass


class SafeIsac(_SafeSac, algorithms.Isac):
    pass


class SafeMappo(_SafePpo, algorithms.Mappo):
    pass


class SafeIppo(_SafePpo, algorithms.Ippo):
    pass


class _SafeConfig(algorithms.AlgorithmConfig):
    @classmethod
    def get_from_yaml(cls, path: str | None = None) -> Any:
        """The settings in the file at `path`, or by default those of BenchMARL's algorithm."""
        name = cls.associated_class().__name__.removeprefix("Safe")
        return cls(**cls._load_from_yaml(name)) if path is None else super().get_from_yaml(path)


@dataclass
class SafeMasacConfig(_SafeConfig, algorithms.MasacConfig):
    """MASAC. With continuous actions there is nothing to mask, and the loss is BenchMARL's."""

    @staticmethod
    def associated_class() -> type:
        return SafeMasac


@dataclass
class SafeIsacConfig(_SafeConfig, algorithms.IsacConfig):
    """ISAC. With continuous actions there is nothing to mask, and the loss is BenchMARL's."""

    @staticmethod
    def associated_class() -> type:
        return SafeIsac


@dataclass
class SafeMappoConfig(_SafeConfig, algorithms.MappoConfig):
    """MAPPO."""

    @staticmethod
    def associated_class() -> type:
        return SafeMappo


@dataclass
class SafeIppoConfig(_SafeConfig, algorithms.IppoConfig):
    """IPPO."""

    @staticmethod
    def associated_class() -> type:
        return SafeIppo
