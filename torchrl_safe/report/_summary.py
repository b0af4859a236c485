"""From runs to the rows of `summary.csv`, and the table that shows them."""

from __future__ import annotations

import csv
import io
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ._runs import Run, grouped
from .statistics import estimate

ALL = "all"


class Row(NamedTuple):
    arm: str
    task: str
    metric: str
    seeds: int
    iqm: float
    low: float
    high: float


def summarise(runs: list[Run]) -> tuple[list[Row], list[str]]:
    """The rows of each task and then those of all, and a sentence on whatever qualifies them."""
    rows, overall, notes = [], [], []
    for metric in sorted({metric for run in runs for metric in _metrics(run)}):
        tasks = grouped((run for run in runs if metric in _metrics(run)), lambda run: run.task)
        scaled: dict[str, dict[str, np.ndarray]] = {}
        for task, peers in tasks.items():
            lowest, span = _range(peers, metric)
            for arm, seeds in grouped(peers, lambda run: run.arm).items():
                scores = np.array([run.curve(metric)[run.frames] for run in seeds])
                rows.append(Row(arm, task, metric, len(seeds), *map(float, estimate(scores))))
                scaled.setdefault(arm, {})[task] = (scores - lowest) / span
                notes += [
                    f"{run.path} ends on a {metric} of {score}, so its rows are NaN."
                    for run, score in zip(seeds, scores, strict=True)
                    if not math.isfinite(score)
                ]
        for arm, strata in sorted(scaled.items()):
            if missing := sorted(tasks.keys() - strata.keys()):
                notes.append(f"{arm} lacks {', '.join(missing)}, so it has no rows for {ALL}.")
                continue
            counts = {len(scores) for scores in strata.values()}
            if len(counts) > 1:
                notes.append(f"{arm} has more seeds on some tasks, which weigh more in {ALL}.")
            found = map(float, estimate(*strata.values()))
            overall.append(Row(arm, ALL, metric, min(counts), *found))
    rows.sort(key=lambda row: (row.task, row.arm))
    return rows + sorted(overall), list(dict.fromkeys(notes))


def as_csv(rows: list[Row]) -> str:
    """A name that a spreadsheet would take for a formula gets an apostrophe before it."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(Row._fields)
    for row in rows:
        names = [printable(name) for name in row[:3]]
        names = [f"'{x}" if x.lstrip().startswith(("=", "+", "-", "@")) else x for x in names]
        writer.writerow([*names, *row[3:]])
    return text.getvalue()


def as_table(rows: list[Row]) -> str:
    """In Markdown, with a column for each metric."""
    metrics = sorted({row.metric for row in rows})
    lines: dict[tuple[str, str], dict[str, Row]] = {}
    for row in rows:
        lines.setdefault((row.task, row.arm), {})[row.metric] = row
    cells = [["task", "arm", "seeds", *metrics]]
    for names, found in lines.items():
        seeds = min(row.seeds for row in found.values())
        cells.append([*names, str(seeds), *(_figures(found.get(metric)) for metric in metrics)])
    return "\n".join(_aligned([[printable(x).replace("|", r"\|") for x in line] for line in cells]))


def printable(text: str) -> str:
    """With line breaks and a terminal's control codes spelt out."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def _metrics(run: Run) -> list[str]:
    """Those of the last evaluation. BenchMARL repeats the return under a lone group's name."""
    last = run.evaluations[run.frames]
    groups = [name for name in last if name.endswith("_return")]
    is_repeated = len(groups) == 1 and last[groups[0]] == last.get("return")
    return [name for name in last if not (is_repeated and name in groups)]


def _range(runs: list[Run], metric: str) -> tuple[float, float]:
    """The start and the length of a task's range, over every episode (Gorsane et al. 2022)."""
    values = [x for run in runs for each in run.evaluations.values() for x in each.get(metric, [])]
    values = [x for x in values if math.isfinite(x)] or [0]
    return min(values), max(values) - min(values) or 1


def _figures(row: Row | None) -> str:
    if row is None:
        return "-"
    iqm, low, high = (f"{x:.0f}" if abs(x) >= 100 else f"{x:#.3g}" for x in row[4:])
    return iqm if math.isnan(row.low) else f"{iqm} ({low} to {high})"


def _aligned(cells: list[list[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for line in [cells[0], ["-" * width for width in widths], *cells[1:]]:
        yield f"| {' | '.join(map(str.ljust, line, widths))} |"
