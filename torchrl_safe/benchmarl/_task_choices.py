"""The tasks that Hydra's `task=<name>` gains."""

from __future__ import annotations

from typing import Any, NamedTuple

from benchmarl.environments import TaskClass, task_config_registry
from hydra.core.config_store import ConfigStore

from ._tasks import HanabiTask, PettingZooBatchTask, SmaxTask

# Listed here, since asking JaxMARL would import JAX for every task.
SMAX_MAPS = ["3m", "8m", "25m", "5m_vs_6m", "10m_vs_11m", "27m_vs_30m", "2s3z", "3s5z", "3s_vs_5z"]
SMAX_MAPS += ["3s5z_vs_3s6z", "6h_vs_8z", "smacv2_5_units", "smacv2_10_units", "smacv2_20_units"]

_OWN_GAME: dict[str, Any] = {"name": "own", "make": "???", "max_steps": "???", "options": {}}
_OWN_GAME |= {"team_reward": None, "one_group": False, "use_state": True}
_ZOMBIES = _OWN_GAME | {
    "name": "zombies",
    "make": "pettingzoo.butterfly.knights_archers_zombies.knights_archers_zombies:parallel_env",
    "max_steps": 150,
    "options": {"max_cycles": 150, "spawn_delay": 5, "max_arrows": 4, "line_death": True},
    "team_reward": "sum",
    "one_group": True,
}


class Choice(NamedTuple):
    """A task's class and its default arguments, in place of a member of BenchMARL's enums."""

    kind: type[TaskClass]
    defaults: dict[str, Any]

    def get_task(self, config: dict[str, Any] | None = None) -> TaskClass:
        return self.kind(**self.defaults | (config or {}))


TASKS = {
    **{f"smax/{name}": Choice(SmaxTask, {"map": name}) for name in SMAX_MAPS},
    **{f"hanabi/{players}": Choice(HanabiTask, {"players": players}) for players in range(2, 6)},
    "pettingzoo/zombies": Choice(PettingZooBatchTask, _ZOMBIES),
    "pettingzoo/own": Choice(PettingZooBatchTask, _OWN_GAME),
}


def store_tasks() -> None:
    task_config_registry.update(TASKS)
    for path, choice in TASKS.items():
        suite, name = path.split("/")
        ConfigStore.instance().store(name, choice.defaults, f"task/{suite}", package="task")
