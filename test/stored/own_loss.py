"""A user's masked losses, which the stored files hold pickles of."""

import torch
from tensordict import TensorDict
from torchrl.objectives import LossModule

import torchrl_safe as safe


@safe.masked
class OwnLoss(LossModule):
    def __init__(self, group):
        super().__init__()
        self.layer, self.group = torch.nn.Linear(5, 1), group

    def forward(self, tensordict):
        return TensorDict(loss=self.layer(tensordict["observation"]).square().mean())


@safe.masked(reads_mask=True)
class OwnMeans(LossModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(5, 1)

    def forward(self, tensordict):
        errors = self.layer(tensordict["observation"]).squeeze(-1).square()
        return TensorDict(loss=safe.masked_mean(errors, tensordict["collector", "mask"]))
