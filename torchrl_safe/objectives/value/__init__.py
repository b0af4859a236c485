"""Value estimators in which nothing at a masked step reaches a valid one."""

from torchrl.objectives import value as stock

from ... import _compat
from .._shared.masked_loss import ESTIMATORS
from ._gae import GAE, MultiAgentGAE
from ._td import TD0Estimator, TD1Estimator, TDLambdaEstimator
from ._vtrace import VTrace

__all__ = ["GAE", "MultiAgentGAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "VTrace"]

ESTIMATORS[stock.TD0Estimator] = TD0Estimator
ESTIMATORS[stock.TD1Estimator] = TD1Estimator
ESTIMATORS[stock.TDLambdaEstimator] = TDLambdaEstimator
ESTIMATORS[stock.GAE] = GAE
ESTIMATORS[stock.VTrace] = VTrace
ESTIMATORS[_compat.MultiAgentGAE] = MultiAgentGAE
