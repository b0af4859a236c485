"""BenchMARL's nine algorithms with our distribution and losses, and tasks on our environments.

Each config and task goes wherever BenchMARL's own does. Importing this package also tells Hydra of
them, as `algorithm=safe_mappo`, `task=smax/2s3z` and so on.
"""

try:
    import benchmarl  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "benchmarl":
        raise
    raise ImportError(
        "torchrl_safe.benchmarl needs BenchMARL: install torchrl_safe with its [benchmarl] extra."
    ) from error

from hydra.core.config_store import ConfigStore

from ._algorithms import (
    SafeIddpg,
    SafeIppo,
    SafeIql,
    SafeIsac,
    SafeMaddpg,
    SafeMappo,
    SafeMasac,
    SafeQmix,
    SafeVdn,
)
from ._configs import (
    SafeIddpgConfig,
    SafeIppoConfig,
    SafeIqlConfig,
    SafeIsacConfig,
    SafeMaddpgConfig,
    SafeMappoConfig,
    SafeMasacConfig,
    SafeQmixConfig,
    SafeVdnConfig,
)
from ._experiment import SafeExperiment
from ._task_choices import store_tasks
from ._tasks import HanabiTask, PettingZooBatchTask, SmaxTask

__all__ = [
    "HanabiTask",
    "PettingZooBatchTask",
    "SafeExperiment",
    "SafeIddpg",
    "SafeIddpgConfig",
    "SafeIppo",
    "SafeIppoConfig",
    "SafeIql",
    "SafeIqlConfig",
    "SafeIsac",
    "SafeIsacConfig",
    "SafeMaddpg",
    "SafeMaddpgConfig",
    "SafeMappo",
    "SafeMappoConfig",
    "SafeMasac",
    "SafeMasacConfig",
    "SafeQmix",
    "SafeQmixConfig",
    "SafeVdn",
    "SafeVdnConfig",
    "SmaxTask",
]

for _name in __all__:
    _class = globals()[_name]
    _class.__module__ = __name__  # which pickles name, so that the files can move
    if _name.endswith("Config"):
        ConfigStore.instance().store(
            f"safe_{_class._stock_name()}", _class.get_from_yaml(), group="algorithm"
        )
store_tasks()
