"""Moving along time, which is usually a tensordict's last batch dimension."""

from __future__ import annotations

import torch
from tensordict import LazyStackedTensorDict, TensorDictBase, lazy_stack
from torch import Tensor


def check_time(data: TensorDictBase) -> None:
    """Refuse anything but a tensordict with time as its last batch dimension."""
    if not isinstance(data, TensorDictBase):
        raise TypeError(f"`data` must be a tensordict, found {type(data).__name__}.")
    if not data.batch_dims or "time" in data.names[:-1]:
        raise ValueError(
            f"`data` must have time as its last batch dimension, found batch size "
            f"{list(data.batch_size)} with the names {data.names}."
        )


def following(x: Tensor, dim: int = -1, fill: bool = False) -> Tensor:
    """Each step's successor along `dim`, and `fill` after the last."""
    later = x.roll(-1, dim)
    later.movedim(dim, 0)[-1:].fill_(fill)
    return later


def previous(x: Tensor, dim: int, fill: bool = False) -> Tensor:
    """Each step's predecessor along `dim`, and `fill` before the first."""
    earlier = x.roll(1, dim)
    earlier.movedim(dim, 0)[:1].fill_(fill)
    return earlier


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
