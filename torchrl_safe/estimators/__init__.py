"""Value estimators in which nothing at a masked step reaches a valid one."""

from ._gae import GAE, MultiAgentGAE
from ._td import TD0Estimator, TD1Estimator, TDLambdaEstimator
from ._vtrace import VTrace

__all__ = ["GAE", "MultiAgentGAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", "VTrace"]
