"""BenchMARL's command line, with our algorithms, tasks and presets among its choices."""

import hydra

from ._commands import run_job

if __name__ == "__main__":
    hydra.main("pkg://benchmarl.conf", "config", version_base=None)(run_job)()
