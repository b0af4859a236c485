"""Verdicts and plots, drawn from the result files alone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from scipy import stats

from reports.equivalence import Verdict, area, interquartile_mean, judge
from reports.panels import panels
from reports.twin_report import has_identical_twin
from training.comparisons import Comparison
from training.results import Result, paired_runs


def areas(runs: list[Result]) -> list[float]:
    return [area(run.frames, run.returns) for run in runs]


def verdict_on(comparison: Comparison, ours: list[Result], theirs: list[Result]) -> Verdict:
    for label, runs in zip(comparison.labels, (ours, theirs), strict=True):
        if any(run.stopped for run in runs):
            return Verdict(f"{label} not finite")
    return judge(areas(ours), areas(theirs), comparison.margin)


def draw(axes: Axes, runs: list[Result], label: str) -> None:
    """The interquartile mean over the seeds, in its 95% bootstrap band."""
    frames = np.linspace(max(run.frames[0] for run in runs), runs[0].frames[-1], 60)
    curves = np.array([np.interp(frames, run.frames, run.returns) for run in runs]).T
    band = stats.bootstrap(
        (curves,), interquartile_mean, axis=-1, method="percentile", n_resamples=1000, rng=0
    ).confidence_interval
    axes.plot(frames, interquartile_mean(curves), label=label)
    axes.fill_between(frames, *band, alpha=0.25)


def report(folder: Path, comparisons: Sequence[Comparison], plot: Path) -> bool:
    """Print a table, save the plots, and say whether every verdict is the expected one.

    An identical twin settles what the seeds leave undecided.
    """
    print("| Comparison | Seeds | Ours | Theirs | Gap (95% interval) | Margin | Verdict |")
    print("|---|---|---|---|---|---|---|")
    drawn, is_as_expected = [], True
    for comparison in comparisons:
        arms = paired_runs(folder, comparison)
        verdict = verdict_on(comparison, *arms)
        is_as_expected &= verdict.outcome == comparison.expected or (
            verdict.outcome == "undecided" and has_identical_twin(folder, comparison.name)
        )
        figures = "- | - | -"
        if not np.isnan(verdict.gap):
            ours, theirs = (interquartile_mean(np.array(areas(runs))) for runs in arms)
            interval = f"{verdict.gap:+.3g} ({verdict.low:+.3g} to {verdict.high:+.3g})"
            figures = f"{ours:.4g} | {theirs:.4g} | {interval}"
            drawn.append((comparison, arms, verdict))
        print(
            f"| {comparison.name} | {len(arms[0])} | {figures} | ±{comparison.margin:g} "
            f"| {verdict.outcome} |"
        )
    titles = [f"{comparison.name}: {verdict.outcome}" for comparison, _, verdict in drawn]
    with panels(titles, plot) as grid:
        for axes, (comparison, arms, _) in zip(grid, drawn, strict=True):
            for runs, label in zip(arms, comparison.labels, strict=True):
                draw(axes, runs, label)
    return is_as_expected
