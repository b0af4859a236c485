"""Train with torchrl_safe and with TorchRL over many seeds, and test whether the curves match.

Finished runs are kept, so a killed benchmark resumes. Exits with 1 unless every verdict is the
expected one, or is "undecided" and has an identical twin (see twin_runs.py).
"""

from dataclasses import dataclass
from pathlib import Path

from common.children import run_script
from reports.curve_report import report
from training.comparisons import COMPARISONS, check_names, choose
from training.results import ARMS
from training.runner import TrainingSettings, train_missing


@dataclass
class Settings(TrainingSettings):
    arms: tuple[str, ...] = ARMS
    """Which sides to train. With none, only the report is drawn."""
    seeds: int | None = None
    """How many seeds; by default each comparison's own number."""
    plot: Path = Path("runs/return_curves.png")


def main(settings: Settings) -> int:
    chosen = choose(COMPARISONS, settings.only)
    check_names("arms", settings.arms, ARMS)
    runs = [
        (comparison, arm, seed)
        for comparison in chosen
        for seed in range(settings.seeds or comparison.seeds)
        for arm in settings.arms
    ]
    train_missing(runs, settings.folder, settings)
    is_as_expected = report(settings.folder, chosen, settings.plot)
    print(f"\nverdict: {'all as expected' if is_as_expected else 'not all as expected'}")
    return 0 if is_as_expected else 1


if __name__ == "__main__":
    run_script(main, Settings)
