"""Train examples/smax.py where a result file is missing, then print the table and draw the plot."""

import asyncio
import csv
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from common.children import run_aloud, run_script
from common.machine import hardware
from reports.panels import panels
from training.results import HOME, Record, is_of, refusal
from training.runner import EXAMPLES

ARMS = {
    "cooperative": "--scenario 2s3z",
    "selfish": "--scenario 2s3z --no-cooperative",
    "qmix": "--scenario 3m --algorithm qmix",
}
SEEDS = (0, 1, 2)
DRAWN = {"cooperative": "cooperative=True", "selfish": "cooperative=False"}


@dataclass
class Settings:
    results: Path = HOME / "cpu" / "smax"
    plot: Path = EXAMPLES.parent / "docs" / "smax.png"


@dataclass
class Run(Record):
    FORMATS = (1,)

    flags: str
    settings: dict
    versions: dict[str, str]
    hardware: str
    cpu_seconds: float
    frames: list[int]
    win_rates: list[float]
    """Of the training episodes that ended in each batch."""
    greedy_win_rate: float

    def check(self) -> None:
        super().check()
        if not self.frames or len(self.frames) != len(self.win_rates):
            raise ValueError("it needs as many win rates as frames, and at least one")
        if not all(is_of(b, int) and a < b for a, b in pairwise([0, *self.frames])):
            raise ValueError("its frames must be integers that rise from 0")
        if not all(
            is_of(x, float) and 0 <= x <= 1 for x in [*self.win_rates, self.greedy_win_rate]
        ):
            raise ValueError("its win rates must be between 0 and 1")


def train(flags: str) -> Run:
    with tempfile.TemporaryDirectory() as out:
        before, command = os.times(), [sys.executable, "smax.py", *flags.split(), "--out", out]
        process = asyncio.run(run_aloud(command, EXAMPLES))
        if process.returncode:
            raise ValueError(f"smax.py {flags} failed.")
        after, about = os.times(), json.loads(Path(out, "run.json").read_text())
        rows = list(csv.DictReader(Path(out, "curve.csv").read_text().splitlines()))
    spent = after.children_user + after.children_system
    return Run(
        flags,
        about["settings"],
        about["versions"],
        hardware("cpu"),
        cpu_seconds=round(spent - before.children_user - before.children_system, 1),
        frames=[int(row["frames"]) for row in rows],
        win_rates=[round(float(row["win rate"]), 4) for row in rows],
        greedy_win_rate=float(process.stdout.split()[-1]),
    )


def result(path: Path, flags: str) -> Run:
    if not path.exists():
        train(flags).write(path)
    run = Run.read(path)
    if run.flags != flags:
        raise refusal(path, f"it ran with {run.flags}, not with {flags}")
    return run


def row(flags: str, runs: list[Run]) -> str:
    def until_95(run: Run) -> str:
        reached = (x for x, y in zip(run.frames, run.win_rates, strict=True) if y >= 0.95)
        return next((f"{x / 1e6:.2f}" for x in reached), "never")

    cells = [
        f"`{flags}`",
        f"{runs[0].frames[-1] / 1e6:.1f}",
        ", ".join(f"{run.greedy_win_rate:.2f}" for run in runs),
        ", ".join(map(until_95, runs)),
        f"{sum(run.cpu_seconds for run in runs) / len(runs) / 60:.1f}",
    ]
    return f"| {' | '.join(cells)} |"


def main(settings: Settings) -> int:
    arms = {
        arm: [result(settings.results / f"{arm}-{x}.json", f"{flags} --seed {x}") for x in SEEDS]
        for arm, flags in ARMS.items()
    }
    print("| Flags | Million frames | Greedy win rate | Million frames to 95% | CPU minutes |")
    print("|---|---|---|---|---|")
    for arm, runs in arms.items():
        print(row(ARMS[arm], runs))
    with panels(["Recurrent MAPPO on 2s3z"], settings.plot) as (axes,):
        axes.figure.set_size_inches(7, 3.8)
        axes.set(ylabel="win rate in training", ylim=(0, 1.02))
        for index, (arm, label) in enumerate(DRAWN.items()):
            for run in arms[arm]:
                (line,) = axes.plot(run.frames, run.win_rates, f"C{index}", linewidth=1)
            line.set_label(label)
    return 0


if __name__ == "__main__":
    run_script(main, Settings)
