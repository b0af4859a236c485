"""Which agents share a nested tensordict."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias

from torchrl.envs.utils import MarlGroupMapType, check_marl_grouping

GroupMap: TypeAlias = Mapping[str, Sequence[Hashable]] | MarlGroupMapType
TAKEN = ("done", "terminated", "truncated", "reward", "state", "won", "next", "collector")


def by_prefix(agents: Iterable[Hashable]) -> dict[str, list]:
    """TorchRL's rule: "archer_0" and "archer_1" form "archer", and any other name is alone."""
    groups: dict[str, list] = {}
    for agent in agents:
        groups.setdefault(re.sub(r"(?<=.)_\d+$", "", str(agent)), []).append(agent)
    return groups


def groups_of(agents: list, group_map: GroupMap | None) -> dict[str, list]:
    if group_map is None:
        group_map = by_prefix(agents)
    elif isinstance(group_map, MarlGroupMapType):
        group_map = group_map.get_group_map(agents)
    groups = {str(name): list(members) for name, members in group_map.items()}
    try:
        check_marl_grouping(groups, agents)
    except ValueError as error:
        raise ValueError(f"`group_map` must list each of {agents} once: {error}.") from None
    if taken := [name for name in groups if name in TAKEN]:
        raise ValueError(f"{taken[0]!r} names an entry, so give its group another in `group_map`.")
    return groups
