"""Masking an estimator that TorchRL, or a user, has built from TorchRL's class."""

from __future__ import annotations

from torchrl.objectives import value as stock

from .. import _compat
from ._gae import GAE, MultiAgentGAE
from ._td import TD0Estimator, TD1Estimator, TDLambdaEstimator
from ._vtrace import VTrace

_OURS = {
    stock.TD0Estimator: TD0Estimator,
    stock.TD1Estimator: TD1Estimator,
    stock.TDLambdaEstimator: TDLambdaEstimator,
    stock.GAE: GAE,
    stock.VTrace: VTrace,
    _compat.MultiAgentGAE: MultiAgentGAE,
}


def adopted(estimator: stock.ValueEstimatorBase | None) -> stock.ValueEstimatorBase | None:
    """Our estimator in place of TorchRL's. A subclass has code of its own, and stays as it is.

    The two share their attributes, so whoever holds TorchRL's can still set its keys or its rates.
    """
    if (kind := _OURS.get(type(estimator))) is None:
        return estimator
    ours = kind.__new__(kind)
    ours.__dict__ = vars(estimator)
    ours._check_settings()
    return ours
