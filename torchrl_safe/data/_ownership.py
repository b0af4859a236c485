"""Whose an input is, under a mask for each agent: one agent's, or shared by all."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from tensordict import TensorDictBase
from torch import Tensor

from ..functional._checks import warn_unless_among
from ._entries import Leaf
from ._keys import Key

_GUESS = (
    "which is a guess from its shape, as it is for any other input. Pass `agent_keys`, a list of "
    "the entries that have a part for each agent, or keep those and the agents' mask in a nested "
    "tensordict whose batch size includes the agents."
)


@dataclass
class Ownership:
    """`agent_keys` decides; or else the group that holds the mask; or else a guess, which warns.

    A key stands for the same entry under "next" too.
    """

    keys: tuple[Key, ...] | None = None  # what is one agent's, if that is known
    home: Key = ()  # for the guess: the top-level name that the mask lies under
    certain: tuple[Key, ...] = ()  # entries that are one agent's wherever they lie
    guessed: list[Key] = field(default_factory=list)  # a module keeps it, and so warns once

    def with_mask_at(self, data: TensorDictBase, key: Key, ndim: int) -> Ownership:
        """Learn from where a mask lies, whose `ndim` dimensions include the agents."""
        if self.keys is not None:
            return self
        for depth in range(1, len(key)):
            if data.get(key[:depth]).batch_dims >= ndim:
                return Ownership((_now(key[:depth]),), (), self.certain, self.guessed)
        home = self.home or _now(key)[:-1][:1]
        return self if home == self.home else replace(self, home=home)

    def also_per_agent(self, keys: list[Key]) -> Ownership:
        return replace(self, certain=tuple(_now(key) for key in keys))

    def is_per_agent(self, leaf: Leaf, keep: Tensor) -> bool:
        """Whether `leaf` has a part for each entry of `keep`."""
        key = _now(leaf.key)
        if key in self.certain:
            return True
        if self.keys is None:
            return leaf.lines_up_with(keep) and self._guess(leaf, leaf.part_of(keep).ndim)
        if not any(key[: len(listed)] == listed for listed in self.keys):
            return False
        if not (leaf.lines_up_with(keep) or leaf.tensor.is_nested):
            raise ValueError(
                f"`agent_keys` covers {key}, of shape {tuple(leaf.tensor.shape)}, which does not "
                f"start with that of the agents' mask, {tuple(keep.shape)}. List only entries that "
                "have a part for each agent."
            )
        return True

    def _guess(self, leaf: Leaf, ndim: int) -> bool:
        x, key = leaf.tensor, _now(leaf.key)
        is_near = key[:-1][:1] == self.home if self.home else len(key) > 1
        has_features = x.ndim > ndim or not x.is_floating_point()
        is_per_agent = leaf.holder.batch_dims >= ndim or is_near or has_features
        reading = "to have a part for each agent" if is_per_agent else "to be shared by the agents"
        message = f"The input {key} is taken {reading}, {_GUESS}"
        warn_unless_among(self.guessed, "agent_keys", message)
        return is_per_agent


def _now(key: Key) -> Key:
    return key[1:] if key[:1] == ("next",) else key
