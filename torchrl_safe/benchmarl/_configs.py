"""BenchMARL's configs, with more settings. At their defaults, the algorithm is BenchMARL's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from benchmarl import algorithms

from . import _algorithms as ours


@dataclass
class _SafeConfig(algorithms.AlgorithmConfig):
    agent_mask_key: str | None = ours.USUAL_MASK
    """The entry of a group that says which of its agents are alive, or None to use none."""
    cooperative: bool | None = None
    """Whether a group's agents share one return, which goes on after a death, as in `GAE`."""

    @classmethod
    def associated_class(cls) -> type:
        """The algorithm that is named as the config is."""
        names = (base.__name__.removesuffix("Config") for base in cls.__mro__)
        return next(getattr(ours, name) for name in names if name in vars(ours))

    @classmethod
    def get_from_yaml(cls, path: str | None = None) -> Any:
        """The settings in the file at `path`, or by default those of BenchMARL's algorithm."""
        if path is None:
            return cls(**cls._load_from_yaml(cls._stock_name()))
        return super().get_from_yaml(path)

    @classmethod
    def _stock_name(cls) -> str:
        return cls.associated_class().__name__.removeprefix("Safe").lower()


@dataclass
class _SafePpoConfig(_SafeConfig):
    normalize_advantage: bool = False
    """Whether each minibatch's advantages are standardised, over the agents that are alive."""


@dataclass
class _SafeQConfig(_SafeConfig):
    double_dqn: bool = False
    """Whether the trained network picks the next action, which the target network then values."""
    n_steps: int = 1
    """The most rewards in one target. A sum stops at the end of a collected batch."""


@dataclass
class SafeMasacConfig(_SafeConfig, algorithms.MasacConfig):
    """The settings of `MasacConfig`, `agent_mask_key` and `cooperative`."""


@dataclass
class SafeIsacConfig(_SafeConfig, algorithms.IsacConfig):
    """The settings of `IsacConfig`, `agent_mask_key` and `cooperative`."""


@dataclass
class SafeMappoConfig(_SafePpoConfig, algorithms.MappoConfig):
    """The settings of `MappoConfig`, `agent_mask_key`, `cooperative` and `normalize_advantage`."""


@dataclass
class SafeIppoConfig(_SafePpoConfig, algorithms.IppoConfig):
    """The settings of `IppoConfig`, `agent_mask_key`, `cooperative` and `normalize_advantage`."""


@dataclass
class SafeIqlConfig(_SafeQConfig, algorithms.IqlConfig):
    """Those of `IqlConfig`, `agent_mask_key`, `cooperative`, `double_dqn` and `n_steps`."""


@dataclass
class SafeVdnConfig(_SafeQConfig, algorithms.VdnConfig):
    """Those of `VdnConfig`, `agent_mask_key`, `cooperative`, `double_dqn` and `n_steps`."""


@dataclass
class SafeQmixConfig(_SafeQConfig, algorithms.QmixConfig):
    """Those of `QmixConfig`, `agent_mask_key`, `cooperative`, `double_dqn` and `n_steps`."""


@dataclass
class SafeMaddpgConfig(_SafeConfig, algorithms.MaddpgConfig):
    """The settings of `MaddpgConfig`, `agent_mask_key` and `cooperative`."""


@dataclass
class SafeIddpgConfig(_SafeConfig, algorithms.IddpgConfig):
    """The settings of `IddpgConfig`, `agent_mask_key` and `cooperative`."""
