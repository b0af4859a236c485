"""Keeps dead agents' entries from what BenchMARL runs outside the loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase

from ..masking._reading import TRAJECTORY_IDS, Reading, mask_keys


@dataclass(frozen=True)
class AgentMask:
    """The entry `name` of a group, which says which of its agents are alive."""

    group: str
    name: str

    @property
    def key(self) -> tuple[str, str]:
        return self.group, self.name

    def clear_inputs(self, keys: list[Any], _policy: Any, args: tuple[TensorDictBase]) -> None:
        """A policy's pre-hook, which puts zeros in dead agents' `keys`."""
        (step,) = args
        alive, agents = Reading.of(step, [self.key], named=[self.key]).valid, step.get(self.group)
        for key in keys:
            agents.set(key, alive.clear(agents.get(key)))

    def cleared(self, batch: TensorDictBase) -> TensorDictBase:
        """A copy in which the dead get 0, since BenchMARL may take the mean over all agents."""
        is_usual = self.key in mask_keys(batch, "auto", [(self.group,)])
        try:
            alive = Reading.of(batch, [self.key], named=[] if is_usual else [self.key]).valid
        except RuntimeError as error:
            raise RuntimeError(
                f"{error} Under BenchMARL, give a turn-based game to PettingZooBatchTask, and name "
                "a mask for deaths as `agent_mask_key`."
            ) from None
        # Each row is one environment's unbroken run, but a collector changes ids after a death.
        batch, key = batch.exclude(*TRAJECTORY_IDS).copy(), ("next", self.group, "reward")
        return batch.set(key, alive.clear(batch.get(key))) if key in batch else batch


def find_masks(experiment: Any, name: str | None, is_required: bool) -> dict[str, AgentMask]:
    """The masks of those groups that have an entry `name` with one value for each agent."""
    env, masks, found = experiment.test_env, {}, {}
    for group, agents in experiment.group_map.items():
        entries = env.observation_spec_unbatched[group].items()
        found[group] = {key: tuple(spec.shape) for key, spec in entries}
        if name is not None and found[group].get(name) in ((len(agents),), (len(agents), 1)):
            masks[group] = AgentMask(group, name)
    if is_required and not masks:
        raise ValueError(
            f"`agent_mask_key` is {name!r}, but no group has such an entry with one value for each "
            f"agent; found {found}. Name one of those, or pass None."
        )
    return masks
