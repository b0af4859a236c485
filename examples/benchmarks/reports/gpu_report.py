"""What the GPU check found, drawn from its result files alone."""

import shlex
from pathlib import Path

from training.results import StepResult, refusal

STEPS = ("tests", "lock_step", "sampling", "twin_runs", "speed")
SUBFOLDER = "steps"


def step_path(folder: Path, step: str) -> Path:
    return folder / SUBFOLDER / f"{step}.json"


def read_step(path: Path) -> StepResult:
    result = StepResult.read(path)
    if result.step != path.stem or result.step not in STEPS:
        raise refusal(path, f"its step is {result.step!r}, and must be its name and in {STEPS}")
    if result.device != "cuda":
        raise refusal(path, f"it ran on {result.device!r}, and a rehearsal is no GPU figure")
    return result


def report(folder: Path) -> None:
    """Print each step's figures, with its command and hardware, and say which have not run."""
    found = {path.stem: read_step(path) for path in (folder / SUBFOLDER).glob("*.json")}
    if not found:
        print("**Nothing is measured on a GPU, and no test has run on one.**")
    elif missing := [f"`{step}`" for step in STEPS if step not in found]:
        print(f"**Not yet run on a GPU:** {', '.join(missing)}.")
    for result in (found[step] for step in STEPS if step in found):
        versions = ", ".join(" ".join(each) for each in result.versions.items())
        print(f"\n### `{result.step}`: {'failed' if result.status else 'passed'}\n")
        print(f"`python {shlex.join(result.command)}`\n")
        print(f"On {result.hardware}, with {versions}, in {result.seconds:.0f} s.\n")
        print(*result.report, sep="\n")
