"""The frame of a training run: its flags, its imports, its optimiser step and its report."""

import argparse
import io
import json
import logging
import shlex
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.metadata import distributions
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, TypeVar, get_type_hints

import torch
import tyro
from filelock import BaseFileLock
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from torchrl import data, modules, objectives
from torchrl.record.loggers import TensorboardLogger
from tqdm import tqdm
from typeguard import CollectionCheckStrategy, TypeCheckError, check_type

import torchrl_safe
from torchrl_safe.report import RunName, add_evaluation, lock_run
from torchrl_safe.testing import check_masks

from . import checkpoints
from .ranges import check_ranges, flag

PACKAGES = (
    "torchrl_safe",
    "torch",
    "tensordict",
    "torchrl",
    "gymnasium",
    "lbforaging",
    "pettingzoo",
    "benchmarl",
    "vmas",
    "jax",
    "jaxmarl",
)
# Settings that are not taken over from a saved run, and those that may change when it resumes.
PATHS, PLACE = ("out", "overwrite", "resume", "evaluate", "export"), ("device", "threads")
ADJUSTABLE = (*PATHS, *PLACE, "frames", "checkpoint_every", "evaluate_every")
Evaluate = Callable[[], torch.Tensor]
"""Plays the greedy policy, and gives each episode's return, or whatever else the run measures."""


@dataclass(kw_only=True)
class RunSettings:
    env: str
    """The environment's name. It also picks the defaults of the other settings."""
    frames: int
    """How many environment steps to train on."""
    seed: int = 0
    device: str = "cpu"
    out: Path | None = None
    """The folder for the curve, its plot and the checkpoint; by default a new one in runs/."""
    overwrite: bool = False
    """Replace the run that the folder holds. Without this flag, such a folder is refused."""
    impl: Literal["safe", "torchrl"] = "safe"
    """Whose distribution and losses to import."""
    threads: int = 1
    """CPU threads. Networks this small gain little from more."""
    checkpoint_every: int = 10_000
    """Frames between two checkpoints."""
    evaluate_every: int = 20_000
    """Frames between two evaluations of the greedy policy. The run also ends with one."""
    resume: Path | None = None
    """The folder of a run to carry on from its last checkpoint, with its settings."""
    evaluate: Path | None = None
    """A run's folder, or its checkpoint.pt, to evaluate without training."""

    def __post_init__(self) -> None:
        check_ranges(vars(self))
        if self.resume and self.evaluate:
            sys.exit("--resume trains and --evaluate does not. Pass one of them.")


Settings = TypeVar("Settings", bound=RunSettings)


def parse(*presets: Settings, by: tuple[str, ...] = ("env",)) -> Settings:
    """Read the flags, with defaults from the first preset that agrees with those named in `by`."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in by:
        peek.add_argument(f"--{name}")
    given = {name: value for name, value in vars(peek.parse_known_args()[0]).items() if value}
    best = max(presets, key=lambda preset: sum(getattr(preset, k) == v for k, v in given.items()))
    settings = tyro.cli(type(best), default=best, description=sys.modules["__main__"].__doc__)
    if settings.resume or settings.evaluate:
        settings = _with_saved_defaults(settings)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*missing transforms required")  # scripts add their own
    torch.set_num_threads(settings.threads)
    torch.manual_seed(settings.seed)
    return settings


def _with_saved_defaults(given: Settings) -> Settings:
    if given.resume:
        saved = checkpoints.read_state(given.resume)["settings"]
    else:
        saved = checkpoints.settings_beside(given.evaluate)
    if foreign := sorted(saved.keys() - {*vars(given), *PATHS}):
        sys.exit(f"{given.resume or given.evaluate} is another script's run: it has {foreign}.")
    saved = {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in saved.items()
        if name not in PATHS + PLACE
    }
    _check_types(saved, given)
    # --export is read again, once the flags that it needs have replaced the saved ones.
    later = {"export": None} if hasattr(given, "export") else {}
    settings = tyro.cli(type(given), default=replace(given, **saved | later))
    for name, value in vars(settings).items():
        # A run that is older than a flag ran with its default.
        used = saved.get(name, getattr(type(given), name, value))
        if given.resume and name not in ADJUSTABLE and value != used:
            sys.exit(f"{flag(name)} cannot change with --resume: the run has {used}.")
        # Both flags may name a module, and somebody's folder must not choose what is imported.
        is_import = name == "network" or (name == "env" and ":" in value)
        if is_import and value != getattr(given, name):
            sys.exit(
                f"The run's settings import {value!r}. If you trust that code, name it yourself: "
                f"{flag(name)} {shlex.quote(value)}"
            )
    return settings


def _check_types(saved: dict[str, Any], given: RunSettings) -> None:
    types = get_type_hints(type(given))
    for name, value in saved.items():
        try:
            check_type(
                value, types[name], collection_check_strategy=CollectionCheckStrategy.ALL_ITEMS
            )
        except TypeCheckError as error:
            run = given.resume or given.evaluate
            sys.exit(f"The settings of {run} are damaged: {name} is {value!r}, but {error}.")


def library(impl: str) -> Any:
    """The one thing that --impl changes."""
    if impl == "safe":
        return torchrl_safe
    homes = (data, modules, objectives, objectives.value, objectives.multiagent)
    return SimpleNamespace(**{k: v for home in homes for k, v in vars(home).items()})


def finite_total(losses: TensorDictBase) -> torch.Tensor:
    """The sum of the losses. If it is not finite, the run stops."""
    terms = {name: value for name, value in losses.items() if name.startswith("loss")}
    total = sum(terms.values())
    if not total.isfinite():
        found = ", ".join(f"{name} = {value.item():.4g}" for name, value in terms.items())
        sys.exit(f"\nStopped: a loss is not finite ({found}).")
    return total


def descend(
    losses: TensorDictBase, optimizer: torch.optim.Optimizer, max_norm: float | None = None
) -> None:
    """Take one optimiser step on the sum of the losses."""
    optimizer.zero_grad()
    finite_total(losses).backward()
    if max_norm is not None:
        torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
    optimizer.step()


def _claim_folder(settings: RunSettings, default: Path, about: bytes) -> tuple[Path, BaseFileLock]:
    """The run's folder, and the lock that keeps a second process out of it."""
    folder = settings.out or settings.resume or default
    with checkpoints.exiting(f"Could not use {folder} as the run's folder (--out)"):
        if not (settings.out or settings.resume or settings.overwrite):
            folder = checkpoints.unused_folder(default)
        folder.mkdir(parents=True, exist_ok=True)
        lock = lock_run(folder)
        if settings.resume and folder.resolve() == settings.resume.resolve():
            return folder, lock
        is_retry = (
            checkpoints.is_unstarted(folder) and (folder / checkpoints.ABOUT).read_bytes() == about
        )
        if settings.overwrite or not is_retry:
            checkpoints.vacate(folder, settings.overwrite)
        if settings.resume and (earlier := settings.resume / checkpoints.RESULTS).exists():
            checkpoints.write_bytes(earlier.read_bytes(), folder / checkpoints.RESULTS)
    return folder, lock


class Report:
    """A run's progress bar, log, evaluations and checkpoints; at its end, the curve and a plot."""

    # What the curve shows, and the entry that holds it at an episode's end.
    measure, entry = "return", "episode_return"

    def __init__(self, name: str, settings: RunSettings, evaluate: Evaluate | None = None) -> None:
        self.name = RunName("examples", settings.env, name, f"seed_{settings.seed}")
        self.title = f"{name}-{settings.env}-{settings.impl}-seed{settings.seed}"
        self.resumed = checkpoints.read_state(settings.resume) if settings.resume else {}
        self.settings = asdict(settings) | dict.fromkeys(PATHS)
        versions = {name: found.version for name in PACKAGES for found in distributions(name=name)}
        about = json.dumps({"settings": self.settings, "versions": versions}, indent=2).encode()
        self.folder, self.lock = _claim_folder(settings, Path("runs") / self.title, about)
        checkpoints.write_bytes(about, self.folder / checkpoints.ABOUT)

        self.parts: dict[str, Any] = {}
        self.has_checked = False
        self.curve: list[tuple[int, float]] = self.resumed.get("curve", [])
        self.frames = self.first_frame = self.last_checkpoint = self.resumed.get("frames", 0)
        self.evaluate, self.last_evaluation = evaluate, self.frames
        self.logger = TensorboardLogger(checkpoints.LOG, str(self.folder))
        self.bar = tqdm(total=settings.frames, initial=self.frames, unit="frame", mininterval=1)
        self.start = time.perf_counter()

    def track(self, **parts: Any) -> None:
        """Keep these `state_dict`s in the checkpoints, and load them if the run is resumed."""
        self.parts |= parts
        if "parts" in self.resumed:
            for name, part in parts.items():
                part.load_state_dict(self.resumed["parts"].pop(name))

    def check(self, batches: list[TensorDictBase], *losses: Any, stand_in: bool = False) -> None:
        """Print what `check_masks` finds in the run's first batch, under any of these losses.

        With `stand_in`, the game has no action mask, and ours forbids nothing on purpose.
        """
        if not self.has_checked:
            reports = [check_masks(batch, loss) for batch in batches for loss in losses]
            for each in dict.fromkeys(each for report in reports for each in report.findings):
                if not (stand_in and each.key == "action_mask"):
                    self.bar.write(f"check_masks: {each}")
            self.has_checked = True

    def record(self, batch: TensorDictBase) -> None:
        """Note the mean return of the episodes that ended in a batch, or else the last one."""
        ended = batch["next", self.entry][batch["next", "done"]]
        self.advance(batch.numel(), ended.mean().item() if len(ended) else None)

    def advance(self, frames: int, latest: float | None) -> None:
        """Count more frames, and put the latest return on the curve, or else the one before."""
        self.frames += frames
        if latest is not None or self.curve:
            latest = self.curve[-1][1] if latest is None else latest
            self.curve.append((self.frames, latest))
            self.logger.log_scalar(self.measure, latest, self.frames)
            self.bar.set_postfix_str(f"{self.measure} {latest:.2f}", refresh=False)
        self.bar.update(frames)

    def end_batch(self, loss: torch.nn.Module, metrics: TensorDictBase | None) -> None:
        """Log what the loss gave in the last update; evaluate and write a checkpoint, if due."""
        for name, value in ({} if metrics is None else metrics.flatten_keys("/")).items():
            self.logger.log_scalar(name, value.detach().float().mean().item(), self.frames)
        every = self.settings["evaluate_every"]
        is_last = self.frames >= self.settings["frames"]
        if is_last or self.frames // every > self.last_evaluation // every:
            self._evaluate()
        if self.frames - self.last_checkpoint >= self.settings["checkpoint_every"]:
            self._checkpoint(loss)

    def _evaluate(self) -> None:
        """It leaves the random stream as it was, so that training does not depend on it."""
        self.last_evaluation, path = self.frames, self.folder / checkpoints.RESULTS
        if self.evaluate is None:
            return
        device = torch.device(self.settings["device"])
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            metrics = {self.measure.replace(" ", "_"): self.evaluate().flatten().tolist()}
        with checkpoints.exiting(f"Could not write {path}, which is left as it was"):
            add_evaluation(path, self.name, self.frames, metrics)

    def _checkpoint(self, loss: torch.nn.Module) -> None:
        """A run may be killed between the two files: the first is all that --resume needs."""
        parts = {name: part.state_dict() for name, part in self.parts.items()}
        state = {"settings": self.settings, "frames": self.frames, "curve": self.curve}
        checkpoints.write(state | {"parts": parts}, self.folder / checkpoints.STATE)
        checkpoints.write(loss.state_dict(), self.folder / checkpoints.WEIGHTS)
        self.logger.experiment.flush()
        self.last_checkpoint = self.frames

    def save(self, loss: torch.nn.Module) -> None:
        self.bar.close()
        speed = (self.frames - self.first_frame) / (time.perf_counter() - self.start)
        if self.last_evaluation != self.frames:  # the last batch had nothing to learn from
            self._evaluate()
        self._checkpoint(loss)
        self.logger.experiment.close()
        rows = "".join(f"{x},{y}\n" for x, y in [("frames", self.measure), *self.curve])
        checkpoints.write_bytes(rows.encode(), self.folder / checkpoints.CURVE)
        figure = Figure(layout="tight")
        axes = figure.subplots()
        axes.set(title=self.title, xlabel="frames", ylabel=f"training {self.measure}")
        axes.plot(*zip(*self.curve, strict=True))
        figure.savefig(image := io.BytesIO(), format="png")
        checkpoints.write_bytes(image.getbuffer(), self.folder / checkpoints.PLOT)
        self.lock.release()
        print(f"{speed:.0f} frames a second; the curve and the checkpoint are in {self.folder}")
