"""The interquartile mean and its bootstrap interval (Agarwal et al. 2021)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Estimate(NamedTuple):
    """An interquartile mean, and the ends of its 95% interval."""

    iqm: np.ndarray
    low: np.ndarray
    high: np.ndarray


def interquartile_mean(values: ArrayLike, axis: int = -1) -> np.ndarray:
    """The mean of what is left without the lowest and the highest quarter, each rounded down."""
    return stats.trim_mean(values, 0.25, axis=axis)


def estimate(*strata: ArrayLike, resamples: int = 9999) -> Estimate:
    """The interquartile mean of all the scores, with a percentile bootstrap within each stratum.

    Args:
        strata: The scores on each task, `[..., seeds]`.
        resamples: How many to draw. Their seed is fixed.

    Returns:
        Three arrays `[...]`. The interval is NaN if a task has one seed, and so shows no spread.
        All three are NaN where a score is not finite, since trimming would hide it.
    """

    def pooled(*samples: np.ndarray, axis: int = -1) -> np.ndarray:
        return interquartile_mean(np.concatenate(samples, axis), axis)

    scores = [np.asarray(x, float) for x in strata]
    is_finite = np.isfinite(np.concatenate(scores, -1)).all(-1)
    # Sorted, so that the interval does not depend on the order in which the files were found.
    scores = [np.sort(np.where(is_finite[..., None], x, 0)) for x in scores]
    low = high = np.nan
    if all(x.shape[-1] > 1 for x in scores):
        options = {"n_resamples": resamples, "method": "percentile", "axis": -1, "rng": 0}
        low, high = stats.bootstrap(scores, pooled, **options).confidence_interval
    return Estimate(*(np.where(is_finite, x, np.nan) for x in (pooled(*scores), low, high)))
