"""Value estimators in which nothing at a masked step reaches a valid one."""

from typing import Any

from torchrl.objectives import value as stock

from ... import _compat
from ._gae import GAE, MultiAgentGAE
from ._td import TD0Estimator, TD1Estimator, TDLambdaEstimator
from ._vtrace import VTrace

__all__ = ["GAE", "MultiAgentGAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "VTrace"]

_OURS = {
    stock.TD0Estimator: TD0Estimator,
    stock.TD1Estimator: TD1Estimator,
    stock.TDLambdaEstimator: TDLambdaEstimator,
    stock.GAE: GAE,
    stock.VTrace: VTrace,
    _compat.MultiAgentGAE: MultiAgentGAE,
}


def _upgrade(estimator: Any) -> None:
    """Turn an estimator that TorchRL has just built into its masked subclass, options and all."""
    if type(estimator) in _OURS:
        estimator.__class__ = _OURS[type(estimator)]
        estimator._check_rates()
