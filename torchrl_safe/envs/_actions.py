"""A group's action spaces, as one spec and one flat action mask."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torchrl.data import Binary, Bounded, Categorical, MultiCategorical, TensorSpec

if TYPE_CHECKING:
    from gymnasium import Space


class Choices:
    """`Discrete` or `MultiDiscrete` actions. Each head is as wide as the widest agent's.

    Attributes:
        counts: How many logits each agent has of its own.
        exists: `[agents, logits]`, False at the padding.
        idle: `[logits]`, the mask of an agent that does not act: each head's first action.
    """

    def __init__(self, spaces: Mapping[str, Any], shape: tuple[int, ...]) -> None:
        self.names, self.spaces, self.shape = list(spaces), list(spaces.values()), shape
        first = self.spaces[0]
        self.sizes = np.array([np.ravel(s.nvec if s.shape else s.n) for s in self.spaces], int)
        self.heads = self.sizes.max(0)
        offsets = np.concatenate([np.arange(head) for head in self.heads])
        self.exists = offsets < self.sizes.repeat(self.heads, axis=1)
        self.idle, self.counts = offsets == 0, self.sizes.sum(1).tolist()
        self.is_padded = not self.exists.all()
        self.spec: TensorSpec = (
            MultiCategorical(self.heads.tolist(), device="cpu").expand(*shape, len(self.heads))
            if first.shape
            else Categorical(len(offsets), shape, device="cpu")
        )
        self.mask_spec = Binary(len(offsets), (*shape, len(offsets)), "cpu", torch.bool)

    def decode(self, agent: int, action: np.ndarray) -> Any:
        """The action as the game takes it."""
        space = self.spaces[agent]
        if self.is_padded and (action >= self.sizes[agent]).any():
            raise ValueError(
                f"The policy chose {action} for {self.names[agent]}, whose actions are {space}. "
                'Give it the group\'s "action_mask", which forbids the padding.'
            )
        if space.shape:
            return action.reshape(space.shape).astype(space.dtype) + space.start
        return int(action) + int(space.start)

    def legal(self, agent: int, mask: Any) -> np.ndarray:
        """The game's mask for one agent, checked, flat and padded. Non-zero means legal."""
        flat = np.hstack(mask) if isinstance(mask, (tuple, list)) else np.asarray(mask).ravel()
        size = self.counts[agent]
        if flat.size != size or not flat[flat.argmin()] >= 0:  # NaN comes first, too
            raise ValueError(
                f"The action mask of {self.names[agent]} must have {size} entries for "
                f"{self.spaces[agent]}, each 0 (illegal) or 1 (legal); found {flat}."
            )
        if not self.is_padded:
            return flat
        legal = self.exists[agent].copy()
        legal[self.exists[agent]] = flat
        return legal

    def draw(self, random: np.random.Generator, count: int, legal: np.ndarray | None) -> np.ndarray:
        """Uniform over the legal actions, or the first action where there is none."""
        lots = 1 - random.random((count, *self.shape, len(self.idle)))
        heads = np.split(lots if legal is None else lots * legal, self.heads.cumsum()[:-1], -1)
        return np.stack([head.argmax(-1) for head in heads], -1).reshape(count, *self.spec.shape)


class Controls:
    """`Box` actions, each agent's within its own bounds."""

    def __init__(self, spaces: Mapping[str, Any], shape: tuple[int, ...], dtype: Any) -> None:
        self.spaces, self.shape = list(spaces.values()), shape
        full = (*shape, *self.spaces[0].shape)
        low, high = (
            torch.tensor(np.reshape([getattr(s, end) for s in self.spaces], full), device="cpu")
            for end in ("low", "high")
        )
        self.low, self.high = low.to(dtype).numpy(), high.to(dtype).numpy()
        self.spec: TensorSpec = Bounded(low.to(dtype), high.to(dtype), full, "cpu", dtype)

    def decode(self, agent: int, action: np.ndarray) -> np.ndarray:
        return np.array(action, self.spaces[agent].dtype)

    def draw(self, random: np.random.Generator, count: int, legal: np.ndarray | None) -> np.ndarray:
        """Uniform between two bounds, and otherwise normal."""
        shape, is_bounded = (count, *self.low.shape), np.isfinite(self.low) & np.isfinite(self.high)
        low, high = (np.where(is_bounded, end, 0) for end in (self.low, self.high))
        drawn = np.where(is_bounded, random.uniform(low, high, shape), random.normal(size=shape))
        return drawn.astype(self.low.dtype).clip(self.low, self.high)


Actions = Choices | Controls


def actions_of(spaces: Mapping[str, Space], shape: tuple[int, ...], dtype: torch.dtype) -> Actions:
    """Batch the action spaces of these agents, whose entries have the leading `shape`."""
    from gymnasium.spaces import Box, Discrete, MultiDiscrete

    (first_name, first), *_ = spaces.items()
    for name, space in spaces.items():
        is_continuous = isinstance(space, Box) and np.issubdtype(space.dtype, np.floating)
        if not is_continuous and not isinstance(space, (Discrete, MultiDiscrete)):
            raise TypeError(
                f"The actions of {name} must be Discrete, MultiDiscrete or a Box of floats, "
                f"found {space}. Wrap the game so that they are."
            )
        # Padding a Box would put dimensions that do nothing into a policy's log-probability.
        if is_continuous != isinstance(first, Box) or space.shape != first.shape:
            raise ValueError(
                f"The actions of {first_name}, {first}, and of {name}, {space}, cannot be "
                "stacked. Put the two into different groups, with `group_map`."
            )
    return Controls(spaces, shape, dtype) if isinstance(first, Box) else Choices(spaces, shape)
