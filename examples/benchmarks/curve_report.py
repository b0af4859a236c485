"""Verdicts and plots, drawn from the result files alone."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy import stats

from comparisons import Comparison
from equivalence import Verdict, area, interquartile_mean, judge
from results import ARMS, Result


def paired_runs(folder: Path, comparison: Comparison) -> tuple[list[Result], list[Result]]:
    """Both arms' runs, for the seeds that both have."""
    runs = [Result.read(path) for path in (folder / comparison.name).glob("*.json")]
    ours, theirs = ({run.seed: run for run in runs if run.arm == arm} for arm in ARMS)
    seeds = sorted(ours.keys() & theirs.keys())
    return [ours[seed] for seed in seeds], [theirs[seed] for seed in seeds]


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


def report(folder: Path, comparisons: list[Comparison], plot: Path) -> bool:
    """Print a table, save the plots, and say whether every verdict is the expected one."""
    print("| Comparison | Seeds | Ours | Theirs | Gap (95% interval) | Margin | Verdict |")
    print("|---|---|---|---|---|---|---|")
    panels, is_as_expected = [], True
    for comparison in comparisons:
        arms = paired_runs(folder, comparison)
        verdict = verdict_on(comparison, *arms)
        is_as_expected &= verdict.outcome == comparison.expected
        figures = "- | - | -"
        if not np.isnan(verdict.gap):
            ours, theirs = (interquartile_mean(np.array(areas(runs))) for runs in arms)
            interval = f"{verdict.gap:+.3g} ({verdict.low:+.3g} to {verdict.high:+.3g})"
            figures = f"{ours:.4g} | {theirs:.4g} | {interval}"
            panels.append((comparison, arms, verdict))
        print(
            f"| {comparison.name} | {len(arms[0])} | {figures} | ±{comparison.margin:g} "
            f"| {verdict.outcome} |"
        )
    if panels:
        columns = min(3, len(panels))
        rows = -(-len(panels) // columns)
        figure = Figure(figsize=(4.2 * columns, 3.1 * rows), layout="tight")
        for index, (comparison, arms, verdict) in enumerate(panels, start=1):
            title = f"{comparison.name}: {verdict.outcome}"
            axes = figure.add_subplot(
                rows, columns, index, title=title, xlabel="frames", ylabel="return"
            )
            for runs, label in zip(arms, comparison.labels, strict=True):
                draw(axes, runs, label)
            axes.locator_params("x", nbins=5)
            axes.legend()
        plot.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(plot, dpi=90)
    return is_as_expected
