"""Our algorithms beside BenchMARL's own on SMAX, from the result files of `make smax-table`."""

from pathlib import Path

import numpy as np

from torchrl_safe.report import Run, read_runs
from torchrl_safe.report.plots import draw_band, panels
from torchrl_safe.report.statistics import estimate

METRIC = "win_rate"


def score(runs: list[Run]) -> str:
    iqm, low, high = estimate(np.array([run.curve(METRIC)[run.frames] for run in runs]))
    return f"{iqm:.2f} ({low:.2f} to {high:.2f})"


def report(folder: Path, plot: Path) -> None:
    """Print the final win rates as `python -m torchrl_safe.report` finds them, and plot all."""
    runs, _ = read_runs(folder)
    pairs = sorted({(run.arm.removeprefix("safe"), run.task) for run in runs})
    print("| Algorithm | Map | Seeds | Ours | BenchMARL's |")
    print("|---|---|---|---|---|")
    with panels([f"{name} on {task}" for name, task in pairs], plot, ylabel="win rate") as grid:
        for axes, (name, task) in zip(grid, pairs, strict=True):
            ours, theirs = (
                [run for run in runs if (run.arm, run.task) == (arm, task)]
                for arm in (f"safe{name}", name)
            )
            cells = name.upper(), task.removeprefix("smax/"), len(ours), score(ours), score(theirs)
            print(f"| {' | '.join(map(str, cells))} |")
            for seeds, label in ((ours, "torchrl_safe"), (theirs, "BenchMARL")):
                draw_band(axes, [run.curve(METRIC) for run in seeds], label)
