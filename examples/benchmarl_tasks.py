"""Level-Based Foraging as a BenchMARL task, on the environment that the other examples use."""

from collections.abc import Callable
from functools import partial

from torchrl.envs import EnvBase

from shared.games import Foraging, foraging_env
from torchrl_safe.benchmarl import PettingZooBatchTask


class ForagingTask(PettingZooBatchTask):
    """The agents share the sum of their rewards, and have action masks."""

    def __init__(self, name: str, config: dict) -> None:
        super().__init__(name, partial(Foraging, name), 50, options=config, team_reward="sum")

    def get_env_fun(
        self, num_envs: int, continuous_actions: bool, seed: int, device: str
    ) -> Callable[[], EnvBase]:
        return partial(foraging_env, self.name, num_envs, seed, device)
