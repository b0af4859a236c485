"""Train with torchrl_safe and with TorchRL over many seeds, and test whether the curves match.

Finished runs are kept, so a killed benchmark resumes. Exits with 1 unless every verdict is the
expected one.
"""

import csv
import json
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import tyro

from comparisons import COMPARISONS, Comparison
from curve_report import report
from machine import default_device, hardware
from results import ARMS, Result

HERE = Path(__file__).resolve().parent


@dataclass
class Settings:
    only: tuple[str, ...] = ()
    """Names of comparisons; by default all."""
    arms: tuple[str, ...] = ARMS
    """Which sides to train. With none, only the report is drawn."""
    seeds: int | None = None
    """How many seeds; by default each comparison's own number."""
    jobs: int = 1
    device: str = default_device()
    results: Path | None = None
    """The folder of result files; by default results/<device type> beside this script."""
    plot: Path = Path("runs/return_curves.png")
    benchmarl_python: str = sys.executable
    """An interpreter that has BenchMARL, which needs an older TorchRL."""


def train(comparison: Comparison, arm: str, seed: int, path: Path, settings: Settings) -> None:
    command = getattr(comparison, arm).split()
    if path.exists():
        if Result.read(path).command != command:
            raise ValueError(f"{path} came from another command. Delete it, or pass --results.")
        return
    python = settings.benchmarl_python if comparison.needs_benchmarl else sys.executable
    python = str(Path(python).absolute()) if Path(python).exists() else python
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        flags = ["--seed", str(seed), "--device", settings.device, "--out", out]
        process = subprocess.run(
            [python, "-m", *command, *flags], cwd=HERE.parent, capture_output=True, text=True
        )
        stopped = next((x for x in process.stderr.splitlines() if x.startswith("Stopped:")), None)
        if process.returncode and not stopped:
            raise ValueError(f"{' '.join(command)} failed:\n{process.stderr[-2000:]}")
        rows = [] if stopped else list(csv.DictReader(Path(out, "curve.csv").read_text().split()))
        Result(
            comparison.name,
            arm,
            seed,
            command,
            **json.loads(Path(out, "run.json").read_text()),
            hardware=hardware(settings.device),
            seconds=round(time.perf_counter() - start, 1),
            frames=[int(row["frames"]) for row in rows],
            returns=[round(float(row["return"]), 3) for row in rows],
            greedy_return=None if stopped else float(process.stdout.split()[-1]),
            stopped=stopped,
        ).write(path)
    print(f"finished {comparison.name}, {arm}, seed {seed}", file=sys.stderr)


def main(settings: Settings) -> int:
    known = {comparison.name: comparison for comparison in COMPARISONS}
    for flag, given, accepted in (("only", settings.only, known), ("arms", settings.arms, ARMS)):
        if unknown := set(given) - set(accepted):
            raise ValueError(f"--{flag} accepts {list(accepted)}, found {sorted(unknown)}.")
    chosen = [known[name] for name in settings.only or known]
    folder = settings.results or HERE / "results" / settings.device.partition(":")[0]
    runs = [
        (comparison, arm, seed, folder / comparison.name / f"{arm}-{seed}.json", settings)
        for comparison in chosen
        for seed in range(settings.seeds or comparison.seeds)
        for arm in settings.arms
    ]
    with ThreadPoolExecutor(settings.jobs) as pool:
        list(pool.map(lambda run: train(*run), runs))
    is_as_expected = report(folder, chosen, settings.plot)
    print(f"\nverdict: {'all as expected' if is_as_expected else 'not all as expected'}")
    return 0 if is_as_expected else 1


if __name__ == "__main__":
    try:
        sys.exit(main(tyro.cli(Settings, description=__doc__)))
    except ValueError as error:
        sys.exit(str(error))
