"""Finds the runs in a folder, and tells their arms and tasks apart by their settings."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

from ._evaluations import Evaluations, read_evaluations
from ._files import ResultError
from ._settings import BENCHMARL, EXAMPLE, UNFINISHED, Settings, last_evaluation_due, read_settings

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Run:
    """One seed of one arm on one task.

    Attributes:
        evaluations: For each number of frames, each metric's value in each episode.
        settings: What the run recorded of them, under dotted names.
    """

    arm: str
    task: str
    seed: str
    path: Path
    evaluations: Evaluations
    settings: Settings

    @property
    def frames(self) -> int:
        """Those of the last evaluation."""
        return max(self.evaluations, default=0)

    def curve(self, metric: str) -> dict[int, float]:
        """The mean over the episodes of each evaluation that has `metric`, by its frames."""
        episodes = {frames: x[metric] for frames, x in self.evaluations.items() if metric in x}
        return {frames: sum(x) / len(x) for frames, x in episodes.items()}


def read_runs(folder: Path) -> tuple[list[Run], list[str]]:
    """The finished runs at any depth of `folder`, and a sentence on each thing that is left out.

    Raises:
        ResultError: If a file is damaged, or two runs have one arm, task and seed.
    """
    if not folder.is_dir():
        raise ResultError(f"{folder} is no folder. Name the one that a sweep wrote into.")
    runs, notes, damaged = [], [], []
    for path in _files(folder, "*.[jJ][sS][oO][nN]"):
        try:
            found = read_evaluations(path) if path.name != EXAMPLE else None
            settings = read_settings(path.parent) if found else {}
        except ResultError as error:
            damaged.append(str(error))
            continue
        if found == {}:
            notes.append(f"{path} is not in marl-eval's layout, and is left out.")
        for name, evaluations in (found or {}).items():
            task = f"{name.environment}/{name.task}"
            runs.append(Run(name.algorithm, task, name.seed, path, evaluations, settings))
    if damaged:
        raise ResultError("\n".join(damaged))
    started = {path.parent for name in (BENCHMARL, EXAMPLE) for path in _files(folder, name)}
    for path in sorted(started - {run.path.parent for run in runs}):
        notes.append(f"{path} has no evaluation, and is left out.")

    runs, finished = _told_apart(runs), []
    _refuse_repeats(runs)
    for peers in grouped(runs, lambda run: (run.task, run.arm)).values():
        for run in peers:
            if _is_finished(run, peers):
                finished.append(run)
            else:
                where = f"{run.path} ({run.seed})"
                notes.append(f"{where} is unfinished, at {run.frames:,} frames, and is left out.")
    return finished, notes


def grouped(runs: Iterable[Run], key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    """The runs that share each value of `key`, in the order of those values."""
    groups = defaultdict(list)
    for run in sorted(runs, key=key):  # type: ignore[arg-type]
        groups[key(run)].append(run)
    return dict(groups)


def _files(folder: Path, pattern: str) -> list[Path]:
    """Without those of hidden folders, of macOS's `._` copies, and of wandb, which has copies."""
    return [
        path
        for path in sorted(folder.rglob(pattern))
        if not any(x.startswith(".") or x == "wandb" for x in path.relative_to(folder).parts)
    ]


def _told_apart(runs: list[Run]) -> list[Run]:
    """Add the settings in which they differ to the names of the arms and of the tasks."""
    names = sorted({name for run in runs for name in run.settings} - {"seed", "env"})
    of_tasks = [name for name in names if name.startswith("task.")]
    of_arms = [name for name in names if not name.startswith(("task.", "task_class."))]
    arms = {x: _varied(of_arms, peers) for x, peers in grouped(runs, lambda x: x.arm).items()}
    tasks = {x: _varied(of_tasks, peers) for x, peers in grouped(runs, lambda x: x.task).items()}
    return [
        replace(
            run,
            arm=_labelled(run.arm, arms[run.arm], run.settings),
            task=_labelled(run.task, tasks[run.task], run.settings),
        )
        for run in runs
    ]


def _varied(names: list[str], runs: list[Run]) -> list[str]:
    """Where two models differ in class, that says all: their other settings do not correspond."""
    varied = []
    for name in names:
        kind = f"{name.split('.')[0]}.class"
        values = defaultdict(set)
        for settings in filter(None, (run.settings for run in runs)):
            values[name == kind or _text(settings.get(kind))].add(_text(settings.get(name)))
        if any(len(seen) > 1 for seen in values.values()):
            varied.append(name)
    return varied


def _text(value: object) -> str:
    return json.dumps(value, default=str, separators=(",", ":"), ensure_ascii=False, sort_keys=True)


def _labelled(title: str, names: list[str], settings: Settings) -> str:
    short = {x: re.sub(r"^(algorithm|experiment|task)\.", "", x) for x in names if x in settings}
    return " ".join([title, *(f"{short[name]}={_text(settings[name])}" for name in short)])


def _is_finished(run: Run, peers: list[Run]) -> bool:
    due = last_evaluation_due(run.settings)
    if due is None:
        due = max(peer.frames for peer in peers)
    is_marked = run.path.with_name(UNFINISHED).exists()
    return bool(run.evaluations) and run.frames >= due and not is_marked


def _refuse_repeats(runs: list[Run]) -> None:
    for (arm, task, seed), same in grouped(runs, lambda x: (x.arm, x.task, x.seed)).items():
        if len(same) > 1:
            raise ResultError(
                f"{' and '.join(str(run.path) for run in same)} each hold {seed} of {arm} on "
                f"{task}. Keep one of them in the folder."
            )
