"""Learning curves in their bootstrap bands, and estimates in their intervals."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ._runs import Run, grouped
from ._summary import ALL, Row, printable
from .statistics import estimate

_MOST_POINTS = 100


@contextmanager
def panels(
    titles: Sequence[str], path: Path, xlabel: str = "frames", ylabel: str = "return"
) -> Iterator[list[Axes]]:
    """Axes to draw on, one for each title. If there are any, they are then saved as one picture."""
    if not titles:
        yield []
        return
    columns = min(3, len(titles))
    rows = -(-len(titles) // columns)
    with matplotlib.rc_context({"text.parse_math": False}):  # a name may hold a dollar sign
        figure = Figure(figsize=(4.8 * columns, 3.4 * rows), layout="constrained")
        yield [
            figure.add_subplot(rows, columns, index, title=title, xlabel=xlabel, ylabel=ylabel)
            for index, title in enumerate(titles, start=1)
        ]
        for axes in figure.axes:
            axes.locator_params("x", nbins=5)
            if axes.get_legend_handles_labels()[0]:
                axes.legend(fontsize="small")
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=100)


def draw_band(
    axes: Axes, curves: Sequence[dict[int, float]], label: str, color: str | None = None
) -> None:
    """Draw the interquartile mean of curves, each a value by its frames, in its 95% band.

    It spans the frames that all of them cover, and each is interpolated between its own points.
    """
    start, end = max(map(min, curves)), min(map(max, curves))
    frames = np.array(sorted({x for curve in curves for x in curve if start <= x <= end} or {end}))
    if len(frames) > _MOST_POINTS:
        frames = np.linspace(start, end, _MOST_POINTS)
    values = [np.interp(frames, list(curve), list(curve.values())) for curve in curves]
    iqm, low, high = estimate(np.transpose(values), resamples=1000)
    marker = "." if len(frames) < 25 else None
    (line,) = axes.plot(frames, iqm, label=label, color=color, marker=marker)
    axes.fill_between(frames, low, high, color=line.get_color(), alpha=0.2, linewidth=0)


def draw_report(runs: list[Run], rows: list[Row], folder: Path) -> list[Path]:
    """Write each metric's curves, with a panel for each task, and the rows of all tasks."""
    colors = {arm: f"C{index}" for index, arm in enumerate(sorted({run.arm for run in runs}))}
    paths: list[Path] = []
    for metric in sorted({row.metric for row in rows}):
        path = folder / f"curves_{re.sub(r'[^0-9A-Za-z]', '_', metric)[:100]}.png"
        paths.append(path.with_stem(f"{path.stem}_{len(paths)}") if path in paths else path)
        tasks = grouped((run for run in runs if run.curve(metric)), lambda run: run.task)
        with panels([printable(x) for x in tasks], paths[-1], ylabel=printable(metric)) as grid:
            for axes, peers in zip(grid, tasks.values(), strict=True):
                for arm, seeds in grouped(peers, lambda run: run.arm).items():
                    # The space keeps a name that starts with an underscore in the legend.
                    label = f" {printable(arm)}"
                    draw_band(axes, [run.curve(metric) for run in seeds], label, colors[arm])
    aggregate = folder / "aggregate.png"
    if overall := [row for row in rows if row.task == ALL]:
        _draw_intervals(overall, colors, aggregate)
        return [*paths, aggregate]
    aggregate.unlink(missing_ok=True)  # an earlier report's would pass for this one's
    return paths


def _draw_intervals(rows: list[Row], colors: dict[str, str], path: Path) -> None:
    metrics = sorted({row.metric for row in rows})
    titles = [printable(metric) for metric in metrics]
    with panels(titles, path, "IQM over all tasks, each scaled to its range", "") as grid:
        for axes, metric in zip(grid, metrics, strict=True):
            shown = [row for row in rows if row.metric == metric]
            for place, row in enumerate(shown):
                axes.hlines(place, row.low, row.high, colors[row.arm], linewidth=10, alpha=0.4)
                axes.plot(row.iqm, place, "|", color=colors[row.arm], markersize=18, mew=2)
            names = [printable(row.arm).replace(" ", "\n") for row in shown]
            axes.set_yticks(range(len(shown)), names, fontsize="small")
            axes.set_ylim(len(shown) - 0.5, -0.5)
