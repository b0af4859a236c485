"""How a Gymnasium environment's observations, actions and action masks become arrays."""

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

NOWHERE = "none found, so every action counts as legal"


class Spaces:
    """Reads one kind of environment. `mask_source` says where its mask is after a reset."""

    def __init__(self, env: gymnasium.Env) -> None:
        self.observations, self.actions = env.observation_space, env.action_space
        if not isinstance(self.actions, (spaces.Discrete, spaces.MultiDiscrete)):
            sys.exit(f"--env needs Discrete or MultiDiscrete actions, found {self.actions}.")
        if not self.observations.is_np_flattenable:
            sys.exit(f"--env needs observations of a fixed size, found {self.observations}.")
        self.logits = int(spaces.flatdim(self.actions))
        self.mask_source, _ = _find_mask(env, *env.reset(), is_terminal=False)

    def observation(self, observation: Any) -> Any:
        """A discrete state stays an index, for an embedding. Anything else is flattened."""
        if isinstance(self.observations, spaces.Discrete):
            return int(observation - self.observations.start)
        return spaces.flatten(self.observations, observation).astype(np.float64)

    def action(self, indices: int | list[int]) -> Any:
        if isinstance(self.actions, spaces.Discrete):
            return indices + int(self.actions.start)
        return (
            np.array(indices, self.actions.dtype).reshape(self.actions.shape) + self.actions.start
        )

    def mask(self, env: gymnasium.Env, observation: Any, info: dict, is_terminal: bool) -> Any:
        source, mask = _find_mask(env, observation, info, is_terminal)
        if source != self.mask_source and not is_terminal:
            warnings.warn(f"Action mask: {source}. At first: {self.mask_source}.", stacklevel=1)
        if mask is None:
            return np.ones(self.logits, bool)
        flat = np.hstack(mask) if isinstance(mask, (tuple, list)) else np.ravel(mask)
        if flat.size != self.logits or not flat.min() >= 0:
            sys.exit(
                f"The action mask in {source} must have {self.logits} entries for {self.actions}, "
                f"each 0 (illegal) or 1 (legal); found {flat}."
            )
        return flat != 0


def _find_mask(
    env: gymnasium.Env, observation: Any, info: dict, is_terminal: bool
) -> tuple[str, Any]:
    for name, entries in (("info", info), ("observation", observation)):
        if isinstance(entries, Mapping) and entries.get("action_mask") is not None:
            return f'{name}["action_mask"]', entries["action_mask"]
    # No loss needs a terminal state's mask, and sb3 never asks for one, so the method may fail.
    if not is_terminal and env.has_wrapper_attr("action_masks"):
        return "action_masks()", env.get_wrapper_attr("action_masks")()
    return NOWHERE, None
