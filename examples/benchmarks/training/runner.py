"""Run an example as a program, and keep what came of it as a result file."""

import csv
import hashlib
import json
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from common.children import in_parallel, run
from common.machine import default_device, hardware
from training.comparisons import Pair
from training.results import Result, folder_of, read_run, run_path

EXAMPLES = Path(__file__).resolve().parents[2]


@dataclass(kw_only=True)
class TrainingSettings:
    only: tuple[str, ...] = ()
    """Names of comparisons; by default all."""
    jobs: int = 1
    """How many runs train side by side."""
    device: str = default_device()
    results: Path | None = None
    """The folder of result files; by default results/<device type> beside this script."""
    benchmarl_python: str = sys.executable
    """An interpreter that has BenchMARL, which needs an older TorchRL."""

    @property
    def folder(self) -> Path:
        return self.results or folder_of(self.device)


def weights_hash(checkpoint: Path) -> str:
    digest = hashlib.sha256()
    for name, value in sorted(torch.load(checkpoint, "cpu").items()):
        if torch.is_tensor(value):
            digest.update(name.encode() + value.numpy().tobytes())
    return digest.hexdigest()


async def train(pair: Pair, arm: str, seed: int, path: Path, settings: TrainingSettings) -> None:
    command = getattr(pair, arm).split()
    python = settings.benchmarl_python if pair.needs_benchmarl else sys.executable
    python = str(Path(python).absolute()) if Path(python).exists() else python
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        flags = ["--seed", str(seed), "--device", settings.device, "--out", out]
        process = await run([python, "-m", *command, *flags], EXAMPLES)
        stopped = next((x for x in process.stderr.splitlines() if x.startswith("Stopped:")), None)
        if process.returncode and not stopped:
            raise ValueError(f"{' '.join(command)} failed:\n{process.stderr[-2000:]}")
        rows = [] if stopped else list(csv.DictReader(Path(out, "curve.csv").read_text().split()))
        about = json.loads(Path(out, "run.json").read_text())
        Result(
            pair.name,
            arm,
            seed,
            command,
            about["settings"],
            about["versions"],
            hardware(settings.device),
            seconds=round(time.perf_counter() - start, 1),
            frames=[int(row["frames"]) for row in rows],
            returns=[float(row["return"]) for row in rows],
            greedy_return=None if stopped else float(process.stdout.split()[-1]),
            stopped=stopped,
            weights=None if stopped else weights_hash(Path(out, "checkpoint.pt")),
        ).write(path)
    print(f"finished {pair.name}, {arm}, seed {seed}", file=sys.stderr)


def train_missing(
    runs: Iterable[tuple[Pair, str, int]], folder: Path, settings: TrainingSettings
) -> None:
    """Train each arm and seed that has no file. The files that exist are checked first."""
    works = []
    for pair, arm, seed in runs:
        path = run_path(folder, pair, arm, seed)
        if path.exists():
            read_run(path, pair)
        else:
            works.append(partial(train, pair, arm, seed, path, settings))
    in_parallel(works, settings.jobs)
