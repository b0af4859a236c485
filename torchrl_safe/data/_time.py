"""Moving along time, which is usually a tensordict's last batch dimension."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, lazy_stack
from torch import Tensor

VALID = ("collector", "mask")
AUTO_MASKS = (VALID, "shifted_valid")
TRAJECTORY = ("collector", "traj_ids")


def check_time(data: TensorDictBase) -> None:
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"`data` must be a tensordict, found {type(data).__name__}.")
    if not data.batch_dims or "time" in data.names[:-1]:
        raise ValueError(
            f"`data` must have time as its last batch dimension, found batch size "
            f"{list(data.batch_size)} with the names {data.names}."
        )


def time_dim_of(data: TensorDictBase, time_dim: int | None, estimator: Any) -> int:
    """The one that is given, or the estimator's, or the one named "time", or else the last."""
    time_dim = getattr(estimator, "time_dim", None) if time_dim is None else time_dim
    if time_dim is None:
        time_dim = data.names.index("time") if "time" in data.names else -1
    return time_dim + data.batch_dims if time_dim < 0 else time_dim


def following(x: Tensor, dim: int = -1) -> Tensor:
    """Each step's successor along `dim`, and 0 after the last."""
    x = x.movedim(dim, -1)
    return torch.cat([x[..., 1:], torch.zeros_like(x[..., :1])], -1).movedim(-1, dim)


def at_steps(data: TensorDictBase, steps: Tensor, dim: int = -1) -> TensorDictBase:
    """`data.gather(dim, steps)`. Indexing also takes ragged groups, and entries of any type."""
    if isinstance(data, LazyStackedTensorDict) and dim % steps.ndim < data.stack_dim < steps.ndim:
        # Before TorchRL 0.15, an index cannot run along such a stack's members.
        pairs = zip(data.tensordicts, steps.unbind(data.stack_dim), strict=True)
        return lazy_stack([at_steps(*pair, dim % steps.ndim) for pair in pairs], data.stack_dim)
    places = [torch.arange(size, device=steps.device) for size in steps.shape]
    index = list(torch.meshgrid(*places, indexing="ij"))
    index[dim] = steps
    # The members of a lazy stack would be the caller's own, and some of them twice.
    return data[tuple(index)].copy().refine_names(*data.names)
