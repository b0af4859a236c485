"""JaxMARL's games."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch

from ._actions import Choices
from ._batch import ENDS, Batch, Key, flags, floats

if TYPE_CHECKING:
    from jaxmarl.environments.multi_agent_env import MultiAgentEnv


class JaxMARLBatch(Batch):
    """Copies of a JaxMARL game, as a TorchRL environment of batch size `[num_envs]`.

    A step of all copies is one compiled call. The entries are those of `PettingZooBatch`, but no
    agent is truncated alone. A game with one kind of agent has the one group `"agents"`, and a
    cooperative game adds the team's `("next", "reward")`. SMAX adds `"state"`, and against its
    scripted enemy `"won"`, which is 1 after the step that wins the battle.

    Args:
        game: A JaxMARL game, its name for `jaxmarl.make`, or one of SMAX's maps, such as "2s3z".
        num_envs: How many copies run side by side.
        seed: Seeds the games and `rand_action`.
        device: Where the tensors go. JAX chooses its own device for the game.

    Attributes:
        game: JaxMARL's game.
        group_map: Each group's agents, in the order of its entries.
    """

    def __init__(
        self,
        game: MultiAgentEnv | str,
        num_envs: int = 1,
        *,
        seed: int | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(num_envs, device, extra="jaxmarl")
        from ._jax_copies import Copies
        from ._jax_rules import rules_of

        rules = rules_of(game)
        self._copies = Copies(rules, num_envs)
        self.game, self.group_map = rules.game, self._copies.group_map
        specs, rewarded = {}, []
        for key, (shape, dtype) in self._copies.layout.items():
            actions = self._copies.actions.get(key[:-1])
            if key[-1] == "reward":
                rewarded.append(key[:-1])
            elif key[-1] == "action_mask" and isinstance(actions, Choices):
                specs[key] = actions.mask_spec
            elif key not in ENDS:
                specs[key] = (flags if dtype == np.bool_ else floats)(*shape)
        self._declare(self._copies.actions, specs, rewarded)
        self._set_seed(seed)

    def _set_seed(self, seed: int | None) -> None:
        super()._set_seed(seed)
        self._copies.seed(int(self._random.integers(2**31)) if seed is None else seed)

    def _restart(self, wanted: np.ndarray) -> None:
        self._keep(self._copies.restart(wanted))

    def _play(self, actions: Mapping[Key, np.ndarray], wanted: np.ndarray) -> None:
        self._keep(self._copies.play(actions, wanted))

    def _keep(self, entries: Mapping[Key, object]) -> None:
        for key, entry in entries.items():
            self._arrays[key] = np.asarray(entry, self._arrays[key].dtype)
