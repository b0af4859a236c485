"""marl-eval's JSON layout: environment, task, algorithm, run, evaluation, metric, episodes."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ._files import ResultError, replacing

FRAMES, BEST = "step_count", "absolute_metrics"
Evaluations = dict[int, dict[str, list[float]]]
"""For each number of frames, in rising order, each metric's value in each episode."""


class RunName(NamedTuple):
    """The four keys under which a file holds a run. BenchMARL's last one is like `"seed_0"`."""

    environment: str
    task: str
    algorithm: str
    seed: str


def add_evaluation(
    path: Path, name: RunName, frames: int, metrics: Mapping[str, Sequence[float]], number: int = 0
) -> None:
    """Add an evaluation to a result file, unless the run already has one at `frames`.

    Args:
        path: The file, which is made if there is none. A kill leaves it whole.
        name: The run within the file.
        frames: How many frames the policy has trained on.
        metrics: Each metric's value in each episode.
        number: The evaluation is stored as `step_<number>`, or under the next number that is free.
    """
    content = _load(path) if path.exists() else {}
    if frames in _runs_in(content, path).get(name, {}):
        return
    run = content
    for key in name:
        run = run.setdefault(key, {})
    best = run.setdefault(BEST, {})
    for metric, values in metrics.items():
        best[metric] = [max([*best.get(metric, []), *values])]
    step = next(key for n in itertools.count(number) if (key := f"step_{n}") not in run)
    run[step] = {FRAMES: frames, **metrics}
    with replacing(path) as file:
        file.write(json.dumps(content).encode())


def read_evaluations(path: Path) -> dict[RunName, Evaluations]:
    """The runs in a file. JSON of another kind has none."""
    return _runs_in(_load(path), path)


def _damaged(path: Path, cause: object) -> ResultError:
    return ResultError(f"{path} is damaged ({cause}). Restore it, or move it out of the folder.")


def _load(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(path, error) from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`json` would keep the last of two seeds of one name, and drop the other."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"it has the key {key!r} twice")
        content[key] = value
    return content


def _below(content: Any, depth: int) -> Iterator[tuple[tuple[str, ...], Any]]:
    """What lies `depth` keys down, or where the nesting ends before that, with its keys."""
    if not depth or not isinstance(content, dict):
        yield (), content
        return
    for key, inner in content.items():
        yield from (((key, *keys), x) for keys, x in _below(inner, depth - 1))


def _runs_in(content: Any, path: Path) -> dict[RunName, Evaluations]:
    depth = len(RunName._fields)
    marks = (keys[depth] for keys, _ in _below(content, depth + 1) if len(keys) > depth)
    if not any(key == BEST or key.startswith("step_") for key in marks):
        return {}
    runs = {}
    for keys, run in _below(content, depth):
        try:
            runs[RunName(*keys)] = _evaluations(run)
        except (TypeError, ValueError, OverflowError) as error:
            cause = error if len(keys) == depth else "it is no run"
            raise _damaged(path, f"under {'/'.join(keys)!r}, {cause}") from None
    return runs


def _evaluations(run: Any) -> Evaluations:
    if not isinstance(run, dict):
        raise ValueError("it is no run")
    found: Evaluations = {}
    for key, step in run.items():
        if key == BEST:
            continue
        frames: Any = step.get(FRAMES) if isinstance(step, dict) else None
        if not _is_number(frames) or not 0 <= frames < 2**63 or frames % 1:
            raise ValueError(f"{key!r} needs a whole number as its {FRAMES}, found {frames!r}")
        if frames in found:
            raise ValueError(f"two evaluations have a {FRAMES} of {frames}")
        found[int(frames)] = {x: _episodes(step[x], f"{key}/{x}") for x in step if x != FRAMES}
        if not found[frames]:
            raise ValueError(f"{key!r} has no metric")
    return dict(sorted(found.items()))


def _episodes(values: Any, key: str) -> list[float]:
    values = values if isinstance(values, list) else [values]
    if not values or not all(map(_is_number, values)):
        found = next((x for x in values if not _is_number(x)), values)
        raise ValueError(f"{key!r} must hold numbers, found {found!r:.40}")
    return [float(x) for x in values]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)
