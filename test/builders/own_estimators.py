"""A user's subclasses of TorchRL's estimators, whose code a loss cannot replace with ours."""

from torchrl.objectives import value


class OwnTD0(value.TD0Estimator):
    pass


class OwnTD1(value.TD1Estimator):
    pass


class OwnGAE(value.GAE):
    pass
