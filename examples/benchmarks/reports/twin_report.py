"""The twin runs' verdicts and plots, drawn from the result files alone."""

from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from torchrl_safe.report.plots import panels
from training.comparisons import TWINS, Twin
from training.results import Result, paired_runs

SUBFOLDER = "twins"


def verdict_on(ours: Result, theirs: Result) -> str:
    """Identical means that every point of the curves is equal to the last bit."""
    if ours.stopped or theirs.stopped:
        return "not finite"
    curves = (zip(run.frames, run.returns, strict=True) for run in (ours, theirs))
    for points in zip_longest(*curves):
        if points[0] != points[1]:
            return f"parts at frame {min(frame for frame, _ in filter(None, points)):,}"
    return "identical"


def weights_of(ours: Result, theirs: Result) -> str:
    """Shown beside the verdict: in a long run, a few gradients round to different neighbours."""
    if not (ours.weights and theirs.weights):
        return "-"
    return "bit-equal" if ours.weights == theirs.weights else "differ"


def twin_pairs(folder: Path, twin: Twin) -> list[tuple[Result, Result]]:
    return list(zip(*paired_runs(folder / SUBFOLDER, twin), strict=True))


def has_identical_twin(folder: Path, name: str) -> bool:
    """On at least one seed, and on every seed that has run."""
    pairs = [pair for twin in TWINS if twin.name == name for pair in twin_pairs(folder, twin)]
    return {verdict_on(*pair) for pair in pairs} == {"identical"}


def report(folder: Path, twins: Sequence[Twin], plot: Path) -> bool:
    """Print a table, save the plots, and say whether the controls part and the rest do not."""
    print("| Twin | Seed | Frames | Points | Verdict | Final weights |\n|---|---|---|---|---|---|")
    drawn, is_as_expected = [], True
    for twin in twins:
        pairs = twin_pairs(folder, twin)
        if not pairs:
            print(f"| {twin.name} | - | - | - | not run | - |")
            is_as_expected = False
        for ours, theirs in pairs:
            verdict = verdict_on(ours, theirs)
            is_as_expected &= verdict.startswith("parts" if twin.is_control else "identical")
            length = f"{max(ours.frames, default=0):,} | {len(ours.frames)}"
            weights = weights_of(ours, theirs)
            print(f"| {twin.name} | {ours.seed} | {length} | {verdict} | {weights} |")
            drawn.append((f"{twin.name}: {verdict}", ours, theirs))
    with panels([title for title, _, _ in drawn], plot) as grid:
        for axes, (_, ours, theirs) in zip(grid, drawn, strict=True):
            axes.plot(ours.frames, ours.returns, "C0", label="torchrl_safe")
            axes.plot(theirs.frames, theirs.returns, "C1o", fillstyle="none", ms=4, label="TorchRL")
    return is_as_expected
