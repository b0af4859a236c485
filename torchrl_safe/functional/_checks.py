"""Checks made at the door. None of them waits for the device."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"`{name}` must be a torch.Tensor, found {type(value).__name__}. "
            f"Convert it with torch.as_tensor({name})."
        )


def check_floating(name: str, value: Tensor) -> None:
    if not (isinstance(value, Tensor) and value.dtype.is_floating_point):
        check_tensor(name, value)
        raise TypeError(f"`{name}` must have a floating-point dtype, found {value.dtype}.")


def check_integer(name: str, value: Tensor) -> None:
    check_tensor(name, value)
    if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
        raise TypeError(f"`{name}` must have an integer dtype, found {value.dtype}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {list(choices)}, found {value!r}.")


def check_non_negative(name: str, value: float) -> None:
    if not 0 <= value < math.inf:
        raise ValueError(f"`{name}` must be a finite number, 0 or more, found {value}.")


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    spare = len(target) - len(shape)
    return spare >= 0 and all(
        size == full or size == 1 for size, full in zip(shape, target[spare:], strict=True)
    )


def sizes_clash(left: Sequence[int], right: Sequence[int]) -> bool:
    """Whether, paired from the front, two sizes differ and neither is 1."""
    return any(a != b and a != 1 and b != 1 for a, b in zip(left, right, strict=False))


def check_broadcast(name: str, value: Tensor, shape: Sequence[int], data: str) -> None:
    if value.shape != shape and not broadcasts_to(value.shape, shape):
        raise ValueError(
            f"`{name}` has shape {tuple(value.shape)}, which does not broadcast to the shape of "
            f"{data}, {tuple(shape)}. Give it one entry for each position, or size 1 along a "
            "dimension that shares one."
        )


def assert_async(holds: Tensor, message: str) -> None:
    """Raise at once on the CPU, and at the next synchronisation on CUDA."""
    if not torch.compiler.is_compiling():
        holds = torch.func.debug_unwrap(holds)  # vmap has no rule for the assertion
    torch._assert_async(holds.all(), message)
