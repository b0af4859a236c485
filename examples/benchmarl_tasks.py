"""How to hand BenchMARL a TorchRL environment of your own: here Level-Based Foraging."""

from typing import Any

from benchmarl.environments import TaskClass
from torchrl.data import Composite
from torchrl.envs import EnvBase

from shared.games import foraging_env


class ForagingTask(TaskClass):
    """Tells BenchMARL where the foraging environment keeps its entries."""

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int, device: str) -> Any:
        return lambda: foraging_env(self.name, num_envs, seed, device)

    def _agent_spec(self, env: EnvBase, key: str) -> Composite:
        agents = env.observation_spec_unbatched["agents"]
        return Composite(agents=Composite({key: agents[key]}, shape=agents.shape))

    def observation_spec(self, env: EnvBase) -> Composite:
        return self._agent_spec(env, "observation")

    def action_mask_spec(self, env: EnvBase) -> Composite:
        return self._agent_spec(env, "action_mask")

    def action_spec(self, env: EnvBase) -> Composite:
        return env.full_action_spec_unbatched

    def group_map(self, env: EnvBase) -> dict[str, list[str]]:
        return {
            "agents": [
                f"agent_{index}" for index in range(env.full_action_spec["agents"].shape[-1])
            ]
        }

    def state_spec(self, env: EnvBase) -> None:
        return None

    info_spec = state_spec

    def max_steps(self, env: EnvBase) -> int:
        return 50

    def supports_discrete_actions(self) -> bool:
        return True

    def supports_continuous_actions(self) -> bool:
        return False

    def has_render(self, env: EnvBase) -> bool:
        return False

    @staticmethod
    def env_name() -> str:
        return "foraging"
