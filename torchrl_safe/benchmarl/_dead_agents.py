"""Keeps dead agents' entries from what BenchMARL runs outside the loss."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from ..functional._mask import as_bool


@dataclass(frozen=True)
class AgentMask:
    """The entry `name` of a group, which says which of its agents are alive."""

    group: str
    name: str

    def alive(self, step: TensorDictBase) -> Tensor:
        """`[..., agents]`."""
        agents = step.get(self.group)
        return as_bool(agents.get(self.name), f"{self.group}/{self.name}").reshape(agents.shape)

    def clear_inputs(self, keys: list[Any], _policy: Any, args: tuple[TensorDictBase]) -> None:
        """A policy's pre-hook, which puts zeros in dead agents' `keys`."""
        (step,) = args
        agents = step.get(self.group)
        agents.update(agents.select(*keys).masked_fill(~self.alive(step), 0))

    def cleared(self, batch: TensorDictBase) -> TensorDictBase:
        """A copy of `batch` with zeros for the dead, in which each death terminates its agent.

        PettingZoo's mask is False for everyone once an episode is over. Those who were merely
        truncated are alive in the copy, since their next observations are there to bootstrap from.
        """
        batch, alive = batch.copy(), self.alive(batch)
        after, outcome = batch.get("next"), batch.get(("next", self.group))
        done, terminated = (
            outcome.get(flag, after.get(flag).unsqueeze(-1)).squeeze(-1)
            for flag in ("done", "terminated")
        )
        survives = self.alive(after) | (alive & done & ~terminated)

        later = outcome.masked_fill(~survives, 0)
        later.set(self.name, survives.reshape(outcome.get(self.name).shape).to(later[self.name]))
        for name, flag in (("done", done), ("terminated", terminated)):
            later.set(name, (flag | ~(alive & survives)).unsqueeze(-1))
        later.update(outcome.select("reward", strict=False).masked_fill(~alive, 0))
        after.set(self.group, later)
        return batch.set(self.group, batch.get(self.group).masked_fill(~alive, 0))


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
