"""Result files: one JSON file for a training run, and one for a step of the GPU check."""

import inspect
import json
import math
import os
from dataclasses import asdict, dataclass, fields
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Any, ClassVar, TypeVar, get_args, get_origin

from training.comparisons import Pair

ARMS = ("ours", "theirs")
HOME = Path(__file__).resolve().parents[1] / "results"

Kind = TypeVar("Kind", bound="Record")


def folder_of(device: str) -> Path:
    return HOME / device.partition(":")[0]


def refusal(path: Path, reason: object) -> ValueError:
    return ValueError(
        f"{path} is not a result that can be used: {reason}. Delete it to run it again."
    )


def is_of(value: object, kind: Any) -> bool:
    """JSON may spell a float as an integer. A boolean is no number."""
    if isinstance(kind, UnionType):
        return any(is_of(value, each) for each in get_args(kind))
    return type(value) in ((int, float) if kind is float else (get_origin(kind) or kind,))


@dataclass
class Record:
    FORMATS: ClassVar[tuple[int, ...]]
    """Those that are read. The last is written."""

    def check(self) -> None:
        """Raise a `ValueError` if the fields make no sense."""
        for field in fields(self):
            if not is_of(value := getattr(self, field.name), field.type):
                kind = inspect.formatannotation(field.type)
                raise ValueError(f"its {field.name} must be {kind}, found {value!r}")

    def write(self, path: Path) -> None:
        """All or nothing, so that a killed benchmark leaves no half of a file."""
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        text = json.dumps({"format": self.FORMATS[-1]} | asdict(self), separators=(",", ":"))
        partial.write_text(text + "\n")
        partial.replace(path)

    @classmethod
    def read(cls: type[Kind], path: Path) -> Kind:
        try:
            stored = json.loads(path.read_bytes())
            version = stored.pop("format", None) if isinstance(stored, dict) else None
            if version not in cls.FORMATS:
                raise ValueError(f"its format is {version!r}, and this script reads {cls.FORMATS}")
            record = cls(**stored)
            record.check()
        except (ValueError, TypeError) as error:
            raise refusal(path, error) from None
        return record


@dataclass
class Result(Record):
    FORMATS = (1, 2)

    comparison: str
    arm: str
    seed: int
    command: list[str]
    settings: dict
    versions: dict[str, str]
    hardware: str
    seconds: float
    frames: list[int]
    returns: list[float]
    greedy_return: float | None
    stopped: str | None
    """The example's message, if a loss was not finite."""
    weights: str | None = None
    """A hash of the final weights, from format 2 on."""

    def check(self) -> None:
        super().check()
        if len(self.frames) != len(self.returns) or not (self.returns or self.stopped):
            raise ValueError("it needs as many returns as frames, and at least one")
        if self.arm not in ARMS:
            raise ValueError(f"its arm is {self.arm!r}, and must be one of {ARMS}")
        for x in self.frames + self.returns:
            if not is_of(x, float) or not math.isfinite(x):
                raise ValueError(f"its frames and returns must be finite numbers, found {x!r}")
        for earlier, later in pairwise([0, *self.frames]):
            if later <= earlier:
                raise ValueError(f"its frames must rise from 0, and {later} follows {earlier}")


@dataclass
class StepResult(Record):
    FORMATS = (1,)

    step: str
    device: str
    command: list[str]
    versions: dict[str, str]
    hardware: str
    seconds: float
    status: int
    """The program's exit status."""
    report: list[str]
    """The lines of its tables, and its last line."""


def run_path(folder: Path, pair: Pair, arm: str, seed: int) -> Path:
    return folder / pair.name / f"{arm}-{seed}.json"


def read_run(path: Path, pair: Pair) -> Result:
    """A run that agrees with its file's name and with its comparison."""
    run = Result.read(path)
    command = getattr(pair, run.arm).split()
    if run.comparison != pair.name:
        raise refusal(path, f"it belongs to {run.comparison!r}, not to {pair.name!r}")
    if path.stem != f"{run.arm}-{run.seed}":
        raise refusal(path, f"it holds seed {run.seed} of {run.arm!r}, unlike its name")
    if run.command != command:
        raise refusal(path, f"it came from another command, {run.command}, than {command}")
    for flag, value in pairwise([*command, "--seed", str(run.seed)]):
        used = run.settings.get(flag.removeprefix("--"), value)
        if flag in ("--env", "--algorithm", "--impl", "--seed") and str(used) != value:
            raise refusal(path, f"it ran with {flag} {used}, not {value}")
    return run


def paired_runs(folder: Path, pair: Pair) -> tuple[list[Result], list[Result]]:
    """Both arms' runs, for the seeds that both have."""
    runs = [read_run(path, pair) for path in sorted((folder / pair.name).glob("*.json"))]
    ours, theirs = ({run.seed: run for run in runs if run.arm == arm} for arm in ARMS)
    seeds = sorted(ours.keys() & theirs.keys())
    return [ours[seed] for seed in seeds], [theirs[seed] for seed in seeds]
