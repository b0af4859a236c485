"""Do two sets of return curves match? An equivalence test on their areas."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from torchrl_safe.report.statistics import interquartile_mean

MIN_SEEDS = 5


class Verdict(NamedTuple):
    outcome: str
    gap: float = np.nan
    low: float = np.nan
    high: float = np.nan


def area(frames: list[int], returns: list[float]) -> float:
    """The area under a curve for each frame, in units of return. The first point reaches to 0."""
    return float(np.average(returns, weights=np.diff([0, *frames])))


def judge(ours: list[float], theirs: list[float], margin: float) -> Verdict:
    """Compare areas that are paired by seed, through a 95% bootstrap interval for their IQM gap.

    "match" if the interval lies inside ±margin, "differs" if it lies wholly outside, and otherwise
    "undecided". With few seeds a bootstrap is far too sure of itself, so they decide nothing.
    """
    if len(ours) < MIN_SEEDS:
        return Verdict("undecided")

    def gap(a: np.ndarray, b: np.ndarray, axis: int = -1) -> np.ndarray:
        return interquartile_mean(a, axis) - interquartile_mean(b, axis)

    low, high = stats.bootstrap(
        (ours, theirs), gap, paired=True, method="percentile", rng=np.random.default_rng(0)
    ).confidence_interval
    outcome = "undecided"
    if -margin < low and high < margin:
        outcome = "match"
    elif low > margin or high < -margin:
        outcome = "differs"
    return Verdict(outcome, float(gap(np.array(ours), np.array(theirs))), float(low), float(high))
