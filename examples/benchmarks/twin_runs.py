"""Run each example once with each library, the noise taken out, and compare them for equality.

Finished runs are kept, so a killed benchmark resumes. Exits with 1 if a twin parts, or if a
control does not.
"""

from dataclasses import dataclass, replace
from pathlib import Path

from common.children import run_script
from reports.twin_report import SUBFOLDER, report
from training.comparisons import TWINS, Twin, choose
from training.results import ARMS, run_path
from training.runner import TrainingSettings, train_missing


@dataclass
class Settings(TrainingSettings):
    seed: int = 0
    fresh: bool = False
    """First delete the chosen twins' results for this seed, as a change to the code calls for."""
    frames: int | None = None
    """Train on this many frames, not on each example's own number. It needs --results."""
    plot: Path = Path("runs/twin_runs.png")


def shortened(twin: Twin, frames: int) -> Twin:
    return replace(twin, **{arm: f"{getattr(twin, arm)} --frames {frames}" for arm in ARMS})


def main(settings: Settings) -> int:
    twins, folder = choose(TWINS, settings.only), settings.folder / SUBFOLDER
    if settings.frames is not None:
        if settings.results is None:
            raise ValueError("--frames needs --results: the default folder holds whole runs.")
        twins = [shortened(twin, settings.frames) for twin in twins]
    runs = [(twin, arm, settings.seed) for twin in twins for arm in ARMS]
    if settings.fresh:
        for run in runs:
            run_path(folder, *run).unlink(missing_ok=True)
    train_missing(runs, folder, settings)
    is_as_expected = report(settings.folder, twins, settings.plot)
    print(f"\nverdict: {'all as expected' if is_as_expected else 'not all as expected'}")
    return 0 if is_as_expected else 1


if __name__ == "__main__":
    run_script(main, Settings)
