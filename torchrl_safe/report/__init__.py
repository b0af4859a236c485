"""Result files in marl-eval's layout. `python -m torchrl_safe.report FOLDER` summarises them.

The modules `statistics` and `plots` need SciPy and Matplotlib, and the rest does not.
"""

from ._evaluations import RunName, add_evaluation
from ._files import ResultError, check_archive, lock_run, replacing
from ._runs import Run, read_runs

__all__ = [
    "ResultError",
    "Run",
    "RunName",
    "add_evaluation",
    "check_archive",
    "lock_run",
    "read_runs",
    "replacing",
]
