"""Gymnasium's observation spaces, as specs and as rows of arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torchrl.data import Categorical, TensorSpec, Unbounded

from ._batch import Key, float_dtype

if TYPE_CHECKING:
    from gymnasium import Space

MASK = "action_mask"


class Part(NamedTuple):
    """One tensor of an observation."""

    path: tuple[str, ...]  # where it lies in the game's observation
    shape: tuple[int, ...]
    dtype: torch.dtype
    states: int = 0  # of a `Discrete` space
    encode: Callable[[Any], Any] | None = None


class Observations:
    """The observation spaces of a group's agents. Smaller arrays are padded with zeros."""

    def __init__(self, spaces: Mapping[str, Space], key: Key, shape: tuple[int, ...]) -> None:
        self.names, self.shape = list(spaces), shape
        self.parts = [_parts_by_key(name, space, key) for name, space in spaces.items()]
        layouts = [
            {key: (len(part.shape), part.dtype) for key, part in parts.items()}
            for parts in self.parts
        ]
        for name, layout in zip(spaces, layouts, strict=True):
            if layout != layouts[0]:
                first = self.names[0]
                raise ValueError(
                    f"The observations of {first}, {spaces[first]}, and of {name}, {spaces[name]}, "
                    "cannot be stacked. Put the two into different groups, with `group_map`."
                )
        self.specs = {key: self._spec([each[key] for each in self.parts]) for key in layouts[0]}

    def _spec(self, parts: list[Part]) -> TensorSpec:
        if states := max(part.states for part in parts):
            return Categorical(states, self.shape, device="cpu")
        widest = map(max, zip(*(part.shape for part in parts), strict=True))
        return Unbounded((*self.shape, *widest), dtype=parts[0].dtype, device="cpu")

    def writer(self, arrays: Mapping[Key, np.ndarray], agent: int) -> Writer:
        seat = (slice(None), agent) if self.shape else (slice(None),)
        views = [
            (part, arrays[key][(*seat, *map(slice, part.shape))])
            for key, part in self.parts[agent].items()
        ]
        return Writer(self.names[agent], views)


class Writer(NamedTuple):
    """Puts one agent's observation into a copy's row."""

    name: str
    views: list[tuple[Part, np.ndarray]]

    def __call__(self, copy: int, observation: Any) -> None:
        for part, view in self.views:
            value = observation
            for name in part.path:
                value = value[name]
            value = np.asarray(value if part.encode is None else part.encode(value))
            if value.shape != part.shape:
                raise ValueError(
                    f"An observation of {self.name} has shape {value.shape}, but its space says "
                    f"{part.shape}. Make the game's observation space match what it returns."
                )
            view[copy] = value


def mask_in(entries: Any) -> Any:
    """The action mask in an observation or an info, or None."""
    return entries.get(MASK) if hasattr(entries, "get") else None


def _parts_by_key(name: str, space: Space, key: Key) -> dict[Key, Part]:
    """A dict of a mask and one other entry is that entry."""
    parts = [part for part in _parts(name, space, ()) if part.path[:1] != (MASK,)]
    if not parts:
        raise TypeError(f"The observations of {name} hold nothing but a mask: found {space}.")
    is_wrapped = len({part.path[:1] for part in parts}) == 1 and MASK in subspaces(space)
    return {(*key, *map(str, part.path[is_wrapped:])): part for part in parts}


def subspaces(space: Space) -> Mapping[str, Space]:
    return space.spaces if isinstance(space, Mapping) else {}  # type: ignore[attr-defined]


def _parts(name: str, space: Space, path: tuple[str, ...]) -> Iterator[Part]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        for entry, inner in space.items():
            yield from _parts(name, inner, (*path, entry))
    elif isinstance(space, spaces.Discrete):
        yield Part(path, (), torch.int64, int(space.n), partial(operator.add, -int(space.start)))
    elif isinstance(space, (spaces.Box, spaces.MultiBinary)):
        is_image = space.dtype == np.uint8 and len(space.shape) > 1
        yield Part(path, space.shape, torch.uint8 if is_image else float_dtype())
    elif space.is_np_flattenable and not isinstance(space, spaces.Text):
        size = int(spaces.flatdim(space))
        yield Part(path, (size,), float_dtype(), encode=partial(spaces.flatten, space))
    else:
        raise TypeError(
            f"The observations of {name} must be numbers of a fixed size, found {space}. "
            "Wrap the game so that they are."
        )
