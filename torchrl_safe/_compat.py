"""Everything that differs between the supported versions of TorchRL and of torch."""

from __future__ import annotations

import inspect
import re
from itertools import chain
from typing import Any

import torch
import torchrl
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl import objectives
from torchrl.modules.distributions import utils as distribution_utils
from torchrl.objectives import multiagent, value

# TorchRL and tensordict are released together, under the same first two numbers.
VERSION = tuple(int(part) for part in re.findall(r"\d+", torchrl.__version__)[:3])

REPORTS_RATIOS = VERSION >= (0, 12)
REDUCES_ESS = VERSION < (0, 13, 3)
# It then scores an action that it draws itself, and writes that over the stored one.
REINFORCE_DRAWS_ANEW = VERSION < (0, 14, 1)
# With a "shifted_valid" entry, these versions divide by the biased standard deviation.
PPO_IS_BIASED_WHEN_SHIFTED = VERSION >= (0, 13)
GAE_IS_BIASED_WHEN_SHIFTED = (0, 13) <= VERSION < (0, 15)
# Autocast keeps a weight that it cast under `no_grad`, and a later pass then gets no gradient.
AUTOCAST_LOSES_GRADIENTS = torch.__version__ < "2.11"


def _since(minor: int, module: Any, name: str, base: type) -> Any:
    """TorchRL's class, or one in its place that says what is missing when it is built."""
    if VERSION[1] >= minor:
        return getattr(module, name)

    def refuse(cls: type, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            f"{name} needs TorchRL 0.{minor} or later, found {torchrl.__version__}. "
            + ("Upgrade." if base is objectives.LossModule else f"Upgrade, or use {base.__name__}.")
        )

    return type(name, (base,), {"__new__": refuse})


MAPPOLoss: Any = _since(13, multiagent, "MAPPOLoss", objectives.ClipPPOLoss)
IPPOLoss: Any = _since(13, multiagent, "IPPOLoss", MAPPOLoss)
MultiAgentGAE: Any = _since(13, value, "MultiAgentGAE", value.GAE)
BCLoss: Any = _since(13, objectives, "BCLoss", objectives.LossModule)
TQCLoss: Any = _since(14, objectives, "TQCLoss", objectives.SACLoss)
RNDLoss: Any = _since(14, objectives, "RNDLoss", objectives.LossModule)


def swap_in(params: TensorDictBase, module: nn.Module) -> Any:
    """A context in which `module` holds `params`."""
    if VERSION >= (0, 13):
        return params.to_module(module, preserve_module_state=False)
    return params.to_module(module)


def inherit_annotations(cls: type) -> None:
    """Before 0.13, a loss's network names are looked for in its own class's annotations only."""
    for base in cls.__mro__[1:]:
        for name, annotation in inspect.get_annotations(base).items():
            cls.__annotations__.setdefault(name, annotation)


def add_missing_options(module: nn.Module, **defaults: Any) -> None:
    """Give the options that this version or class lacks the values that switch them off."""
    for name, default in defaults.items():
        if not hasattr(module, name):
            setattr(module, name, default)


def with_scalars(
    loss: Any, losses: dict[str, Tensor], scalars: dict[str, Tensor], batch: torch.Size
) -> TensorDictBase:
    """The output of SAC or IQL. Unreduced losses have the batch's size, and no room for scalars."""
    if loss.reduction != "none" or VERSION < (0, 11, 1):
        return TensorDict(losses | scalars, [])
    out = TensorDict(losses, batch)
    for name in scalars if loss.scalar_output_mode == "non_tensor" else ():
        out.set_non_tensor(name, scalars[name])
    return out


def clip_range(loss: Any) -> tuple[Tensor, Tensor]:
    """How far below and above 1 the ratio may go. Before 0.14 a pair is kept in one buffer."""
    if VERSION >= (0, 14) and loss._asymmetric_clip:
        return loss.clip_epsilon_low, loss.clip_epsilon_high
    epsilon = loss.clip_epsilon
    return (epsilon[0], epsilon[1]) if epsilon.numel() == 2 else (epsilon, epsilon)


def alpha_batch(data: TensorDictBase | None) -> tuple[TensorDictBase | None, ...]:
    """The further argument of CQL's and CrossQ's `alpha_loss`, which came with 0.13."""
    return (data,) if VERSION >= (0, 13) else ()


def register_gae(trainer: Any, gae: nn.Module | None) -> None:
    """Before 0.13, `PPOTrainer` runs only an estimator that it has built itself."""
    if VERSION < (0, 13) and gae is not None:
        trainer.register_op("pre_epoch", gae)
        trainer._pre_epoch_ops.insert(0, trainer._pre_epoch_ops.pop())  # before the buffer's


def trainer_from_env(build: Any, *args: Any, **kwargs: Any) -> Any:
    """`PPOTrainer.from_env`, which calls `build` in place of the class."""
    from torchrl.trainers.algorithms import PPOTrainer

    if VERSION < (0, 15):
        raise NotImplementedError(
            f"`from_env` needs TorchRL 0.15, found {torchrl.__version__}. Call the constructor."
        )
    return PPOTrainer.from_env.__func__(build, *args, **kwargs)


def tokenizing_device(loss: Any) -> torch.device:
    """Where `SFTLoss` makes its tokens. From 0.14 on, its `device` is a buffer, and a fallback."""
    if VERSION >= (0, 14):
        return next(chain(loss.parameters(), loss.buffers())).device
    return loss.device or torch.get_default_device()


def sample_with_log_prob(dist: Distribution, count: int, reparameterize: bool) -> Any:
    if VERSION >= (0, 14):
        return distribution_utils.sample_and_log_prob(dist, (count,), reparameterize=reparameterize)
    sample = dist.rsample((count,)) if reparameterize else dist.sample((count,))
    return sample, dist.log_prob(sample)


def call_value_network(
    estimator: Any, data: TensorDictBase, params: Any, next_params: Any
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Values, next values, and from 0.13 on the steps that `shifted=True` had room for."""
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


def room_for_every_step(value: Tensor, batch: torch.Size) -> Tensor | None:
    """The last result of `call_value_network`, for a `shifted=True` that needed no slots."""
    return value.new_ones(batch, dtype=torch.bool) if VERSION >= (0, 13) else None


def check_recurrent_inputs(estimator: Any, data: TensorDictBase, time_dim: int | None) -> None:
    if VERSION >= (0, 15) and isinstance(estimator, value.GAE):
        estimator._validate_recurrent_inputs(data, time_dim)


def group_ids(estimator: Any, data: TensorDictBase) -> Tensor | None:
    """The entry that `group_key` names."""
    return estimator._group_ids(data) if VERSION >= (0, 14) else None


def own_mask_keys(estimator: Any) -> tuple[Any, ...]:
    """The mask that 0.15's GAE is given through `set_keys(valid=...)`."""
    key = getattr(estimator.tensor_keys, "valid", None)
    return () if key is None else (key,)
