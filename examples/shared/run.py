"""The frame of a training run: its flags, its imports, its optimiser step and its report."""

import argparse
import csv
import json
import logging
import sys
import time
import warnings
from dataclasses import asdict, dataclass
from importlib.metadata import distributions
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, TypeVar

import torch
import tyro
from matplotlib.figure import Figure
from tensordict import TensorDictBase
from torchrl import modules, objectives
from tqdm import tqdm

import torchrl_safe

PACKAGES = (
    "torchrl_safe",
    "torch",
    "tensordict",
    "torchrl",
    "gymnasium",
    "lbforaging",
    "benchmarl",
    "vmas",
)


@dataclass(kw_only=True)
class RunSettings:
    env: str
    """The environment's name. It also picks the defaults of the other settings."""
    frames: int
    """How many environment steps to train on."""
    seed: int = 0
    device: str = "cpu"
    out: Path | None = None
    """The folder for the curve, its plot and the checkpoint; by default one under runs/."""
    impl: Literal["safe", "torchrl"] = "safe"
    """Whose distribution and losses to import."""
    threads: int = 1
    """CPU threads. Networks this small gain little from more."""

    def __post_init__(self) -> None:
        if self.frames < 1:
            sys.exit(f"--frames must be 1 or more, found {self.frames}.")


Settings = TypeVar("Settings", bound=RunSettings)


def parse(*presets: Settings, by: tuple[str, ...] = ("env",)) -> Settings:
    """Read the flags, with defaults from the first preset that agrees with those named in `by`."""
    peek = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in by:
        peek.add_argument(f"--{name}")
    given = {name: value for name, value in vars(peek.parse_known_args()[0]).items() if value}
    best = max(presets, key=lambda preset: sum(getattr(preset, k) == v for k, v in given.items()))
    settings = tyro.cli(type(best), default=best, description=sys.modules["__main__"].__doc__)
    logging.getLogger("torchrl").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", ".*missing transforms required")  # no policy here recurs
    torch.set_num_threads(settings.threads)
    torch.manual_seed(settings.seed)
    return settings


def library(impl: str) -> Any:
    """The one thing that --impl changes."""
    if impl == "safe":
        return torchrl_safe
    homes = (modules, objectives, objectives.value, objectives.multiagent)
    return SimpleNamespace(**{k: v for home in homes for k, v in vars(home).items()})


def finite_total(losses: TensorDictBase) -> torch.Tensor:
    """The sum of the losses. If it is not finite, the run stops."""
    terms = {name: value for name, value in losses.items() if name.startswith("loss_")}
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


class Report:
    """A progress bar while training runs; then the curve, its plot and a checkpoint."""

    def __init__(self, name: str, settings: RunSettings) -> None:
        self.title = f"{name}-{settings.env}-{settings.impl}-seed{settings.seed}"
        self.folder = settings.out or Path("runs") / self.title
        self.folder.mkdir(parents=True, exist_ok=True)
        installed = {package.name.lower(): package.version for package in distributions()}
        versions = {name: installed[name] for name in PACKAGES if name in installed}
        about = {"settings": asdict(settings) | {"out": None}, "versions": versions}
        (self.folder / "run.json").write_text(json.dumps(about, indent=2))
        self.bar = tqdm(total=settings.frames, unit="frame", mininterval=1)
        self.curve: list[tuple[int, float]] = []
        self.frames, self.start = 0, time.perf_counter()

    def record(self, batch: TensorDictBase) -> None:
        """Note the mean return of the episodes that ended in a batch, or else the last one."""
        self.frames += batch.numel()
        ended = batch["next", "episode_return"][batch["next", "done"]]
        if len(ended) or self.curve:
            latest = ended.mean().item() if len(ended) else self.curve[-1][1]
            self.curve.append((self.frames, latest))
            self.bar.set_postfix_str(f"return {latest:.2f}", refresh=False)
        self.bar.update(batch.numel())

    def save(self, loss: torch.nn.Module) -> None:
        self.bar.close()
        speed = self.frames / (time.perf_counter() - self.start)
        with (self.folder / "curve.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("frames", "return"), *self.curve])
        figure = Figure(layout="tight")
        axes = figure.subplots(subplot_kw={"xlabel": "frames", "ylabel": "training return"})
        axes.set_title(self.title)
        axes.plot(*zip(*self.curve, strict=True))
        figure.savefig(self.folder / "curve.png")
        torch.save(loss.state_dict(), self.folder / "checkpoint.pt")
        print(f"{speed:.0f} frames a second; the curve and the checkpoint are in {self.folder}")
