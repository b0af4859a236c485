"""Everything that differs between the supported versions of TorchRL."""

from __future__ import annotations

import inspect
from typing import Any

import torchrl
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl import objectives
from torchrl.modules.distributions import utils as distribution_utils
from torchrl.objectives import multiagent, value

# In 0.11 ClipPPOLoss reports no ratios, and reduces ESS like a loss.
REPORTS_RATIOS = hasattr(objectives.PPOLoss, "_maybe_normalize_advantage")


def _or_refusal(module: Any, name: str, base: type) -> Any:
    """TorchRL's class, or one in its place that says what is missing when it is built."""
    if hasattr(module, name):
        return getattr(module, name)

    def refuse(cls: type, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"{name} needs TorchRL 0.15, found {torchrl.__version__}. "
            f"Upgrade, or use {base.__name__}."
        )

    return type(name, (base,), {"__new__": refuse})


MAPPOLoss: Any = _or_refusal(multiagent, "MAPPOLoss", objectives.ClipPPOLoss)
IPPOLoss: Any = _or_refusal(multiagent, "IPPOLoss", MAPPOLoss)
MultiAgentGAE: Any = _or_refusal(value, "MultiAgentGAE", value.GAE)

_SWAP_OPTIONS = (
    {"preserve_module_state": False}
    if "preserve_module_state" in inspect.signature(TensorDictBase.to_module).parameters
    else {}
)


def swap_in(params: TensorDictBase, module: nn.Module) -> Any:
    """A context in which `module` holds `params`."""
    return params.to_module(module, **_SWAP_OPTIONS)


def inherit_annotations(cls: type) -> None:
    """0.11 looks for a loss's network names in the annotations of its own class only."""
    for base in cls.__mro__[1:]:
        for name, annotation in inspect.get_annotations(base).items():
            cls.__annotations__.setdefault(name, annotation)


def add_missing_options(module: nn.Module, **defaults: Any) -> None:
    """Give the options that 0.11 lacks the values that switch them off."""
    for name, default in defaults.items():
        if not hasattr(module, name):
            setattr(module, name, default)


def clip_range(loss: Any) -> tuple[Tensor, Tensor]:
    """How far below and above 1 the ratio may go. 0.11 keeps a pair in one buffer."""
    if getattr(loss, "_asymmetric_clip", False):
        return loss.clip_epsilon_low, loss.clip_epsilon_high
    epsilon = loss.clip_epsilon
    return (epsilon[0], epsilon[1]) if epsilon.numel() == 2 else (epsilon, epsilon)


def sample_with_log_prob(dist: Distribution, count: int, reparameterize: bool) -> Any:
    if hasattr(distribution_utils, "sample_and_log_prob"):
        return distribution_utils.sample_and_log_prob(dist, (count,), reparameterize=reparameterize)
    sample = dist.rsample((count,)) if reparameterize else dist.sample((count,))
    return sample, dist.log_prob(sample)


def call_value_network(
    estimator: Any, data: TensorDictBase, params: Any, next_params: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Values, next values, and the steps that 0.15's `shifted=True` had room for."""
    value, next_value, *fitted = estimator._call_value_nets(
        data=data.exclude(("next", "truncated")),  # 0.11 would write into the caller's tensor
        params=params,
        next_params=next_params,
        single_call=estimator.shifted,
        value_key=estimator.tensor_keys.value,
        detach_next=True,
        vmap_randomness=estimator.vmap_randomness,
    )
    return value, next_value, fitted[0] if fitted else None


def check_recurrent_inputs(estimator: Any, data: TensorDictBase, time_dim: int | None) -> None:
    if hasattr(estimator, "_validate_recurrent_inputs"):
        estimator._validate_recurrent_inputs(data, time_dim)


def own_mask_keys(estimator: Any) -> tuple[Any, ...]:
    """The mask that 0.15's GAE is given through `set_keys(valid=...)`."""
    key = getattr(estimator.tensor_keys, "valid", None)
    return () if key is None else (key,)
