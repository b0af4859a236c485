"""BenchMARL's command line, with our algorithms, tasks and presets among its choices."""

import hydra

from ._commands import run_job
from ._presets import config_with_presets

if __name__ == "__main__":
    hydra.main("pkg://benchmarl.conf", config_with_presets(), version_base=None)(run_job)()
