"""Run the checks that need a GPU, offline and on this interpreter. Each step leaves a result file.

Exits with 1 if a step fails. `--device cpu` rehearses them.
"""

import os
import shlex
import sys
import time
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from typing import Literal

import torch

from common.children import in_parallel, run_aloud, run_script
from common.machine import hardware
from reports.gpu_report import STEPS, step_path
from training.comparisons import TWINS, check_names
from training.results import StepResult, folder_of

ROOT = Path(__file__).resolve().parents[2]
TWIN_FRAMES = 12_000  # all of sac-cartpole would take too long for one step


@dataclass
class Settings:
    steps: tuple[str, ...] = STEPS
    device: Literal["cuda", "cpu"] = "cuda"
    jobs: int = min(8, os.cpu_count() or 1)
    """Processes side by side, for the tests and the twin runs."""
    results: Path | None = None
    """The folder of result files; by default results/<device> beside this script."""
    flags: str = ""
    """More flags for the program of a single step, as in --flags='--sections loss'."""


def command_of(step: str, settings: Settings) -> list[str]:
    """The arguments for Python, from the repository's root."""
    device, jobs = settings.device, settings.jobs
    command = f"examples/benchmarks/{step}.py --device {device}"
    if step == "tests":
        command = f"-m pytest -v -k {device} --backend inductor -n {jobs} --dist loadgroup"
    elif step == "twin_runs":
        names = [twin.name for twin in TWINS if find_spec("benchmarl") or not twin.needs_benchmarl]
        command += f" --jobs {jobs} --frames {TWIN_FRAMES} --fresh --results runs/{device}"
        command += f" --only {' '.join(names)}"
    return shlex.split(f"{command} {settings.flags}")


def tables_and_verdict(output: str) -> list[str]:
    """A traceback or a warning would bring the machine's paths into the result file."""
    lines = output.strip().splitlines()
    kept = []
    for line, following in pairwise(lines):
        if line.startswith("|"):
            kept += [line] if following.startswith("|") else [line, ""]
    return kept + [line.strip("= ") for line in lines[-1:]]


async def run_step(step: str, path: Path, settings: Settings) -> None:
    command, start = command_of(step, settings), time.perf_counter()
    print(f"\n{step}: python {shlex.join(command)}", flush=True)
    path.unlink(missing_ok=True)
    process = await run_aloud([sys.executable, *command], ROOT)
    StepResult(
        step,
        settings.device,
        command,
        {name: version(name) for name in ("torch", "tensordict", "torchrl")},
        hardware(settings.device),
        seconds=round(time.perf_counter() - start, 1),
        status=process.returncode,
        report=tables_and_verdict(process.stdout),
    ).write(path)


def main(settings: Settings) -> int:
    check_names("steps", settings.steps, STEPS)
    if not settings.steps or (settings.flags and len(settings.steps) > 1):
        raise ValueError(
            f"--steps needs a step, and only one with --flags; found {list(settings.steps)}."
        )
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise ValueError("No CUDA device found. To rehearse the steps, pass --device cpu.")
    folder = settings.results or folder_of(settings.device)
    paths = {step: step_path(folder, step) for step in settings.steps}
    in_parallel([partial(run_step, *each, settings) for each in paths.items()], jobs=1)
    failed = [step for step, path in paths.items() if StepResult.read(path).status]
    print(f"verdict: {', '.join(failed) or 'no step'} failed on {settings.device}")
    return 1 if failed else 0


if __name__ == "__main__":
    run_script(main, Settings)
