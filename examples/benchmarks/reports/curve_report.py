"""Verdicts and plots, drawn from the result files alone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reports.equivalence import Verdict, area, judge
from reports.twin_report import has_identical_twin
from torchrl_safe.report.plots import draw_band, panels
from torchrl_safe.report.statistics import interquartile_mean
from training.comparisons import Comparison
from training.results import Result, paired_runs


def areas(runs: list[Result]) -> list[float]:
    return [area(run.frames, run.returns) for run in runs]


def verdict_on(comparison: Comparison, ours: list[Result], theirs: list[Result]) -> Verdict:
    for label, runs in zip(comparison.labels, (ours, theirs), strict=True):
        if any(run.stopped for run in runs):
            return Verdict(f"{label} not finite")
    return judge(areas(ours), areas(theirs), comparison.margin)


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
                curves = [dict(zip(run.frames, run.returns, strict=True)) for run in runs]
                draw_band(axes, curves, label)
    return is_as_expected
