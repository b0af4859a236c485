"""Gymnasium's environments."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ._actions import Choices, actions_of
from ._batch import ENDS, Key, float_dtype
from ._games import Games
from ._observations import Observations, mask_in

if TYPE_CHECKING:
    import gymnasium


class GymBatch(Games):
    """Copies of a Gymnasium environment, as a TorchRL environment of batch size `[num_envs]`.

    It writes `"observation"` and, if the game has one, `"action_mask"`: from its
    `info["action_mask"]`, its `observation["action_mask"]` or its method `action_masks()`. At an
    episode's end `"next"` holds the last state with its own mask, not the next episode's first.

    Args:
        make: A function that builds the game, or its id in Gymnasium's registry.
        num_envs: How many copies run side by side.
        seed: Seeds the games and `rand_action`.
        device: Where the tensors go.

    Attributes:
        games: The copies.
        mask_source: Where the action mask was found after a reset, or None.
    """

    def __init__(
        self,
        make: Callable[[], gymnasium.Env] | str,
        num_envs: int = 1,
        *,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(num_envs, device, extra="gym")
        import gymnasium

        if isinstance(make, str):
            make = partial(gymnasium.make, make, disable_env_checker=True)
        self._build(make, (gymnasium.Env,))
        game = self.games[0]
        self._name = name = game.spec.id if game.spec else type(game.unwrapped).__name__
        actions = actions_of({name: game.action_space}, (), float_dtype())
        observations = Observations({name: game.observation_space}, ("observation",), ())
        # Seeded, since a game may remember this episode when it starts the next.
        specs, (observation, info) = dict(observations.specs), game.reset(seed=0)
        self.mask_source, self._has_method = None, game.has_wrapper_attr("action_masks")
        if isinstance(actions, Choices):
            self.mask_source, _ = self._find_mask(0, observation, info, is_terminal=False)
            if self.mask_source is not None:
                specs["action_mask",] = actions.mask_spec
        self._declare({(): actions}, specs, rewarded=[()])
        self._write = observations.writer(self._arrays, 0)
        self._show(0, observation, info, is_terminal=False)
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        super()._set_seed(seed)
        # Only the next reset gets one, since seeding makes some games load themselves anew.
        self._seeds = {copy: self._next_seed(copy) for copy in range(len(self.games))}

    def _restart(self, wanted: np.ndarray) -> None:
        for key in ENDS:
            self._arrays[key][wanted] = False
        for copy in wanted.nonzero()[0].tolist():
            observation, info = self.games[copy].reset(seed=self._seeds.pop(copy, None))
            self._show(copy, observation, info, is_terminal=False)

    def _play(self, actions: Mapping[Key, np.ndarray], wanted: np.ndarray) -> None:
        arrays, decode, chosen = self._arrays, self._actions[()].decode, actions[()]
        for copy in wanted.nonzero()[0].tolist():
            step = self.games[copy].step(decode(0, chosen[copy]))
            observation, reward, terminated, truncated, info = step
            self._show(copy, observation, info, terminated)
            arrays["reward",][copy] = reward
            arrays["terminated",][copy], arrays["truncated",][copy] = terminated, truncated
        arrays["done",] = arrays["terminated",] | arrays["truncated",]

    def _show(self, copy: int, observation: Any, info: dict, is_terminal: bool) -> None:
        self._write(copy, observation)
        actions = self._actions[()]
        if not isinstance(actions, Choices):
            return
        source, mask = self._find_mask(copy, observation, info, is_terminal)
        if (source is None) != (self.mask_source is None) and not is_terminal:
            raise ValueError(
                f"{self._name} gives an action mask in {source or self.mask_source}, but not "
                "always. Make it give one after a reset, at each step and at a time limit."
            )
        if self.mask_source is not None:
            self._arrays["action_mask",][copy] = True if mask is None else actions.legal(0, mask)

    def _find_mask(
        self, copy: int, observation: Any, info: dict, is_terminal: bool
    ) -> tuple[str | None, Any]:
        for name, entries in (("info", info), ("observation", observation)):
            if (mask := mask_in(entries)) is not None:
                return f'{name}["action_mask"]', mask
        # No loss needs a terminal state's mask, and sb3 never asks for one, so the method may fail.
        if self._has_method and not is_terminal:
            return "action_masks()", self.games[copy].get_wrapper_attr("action_masks")()
        return None, None
