"""A user's masked loss, which modules-0.3.0.pt holds a pickle of."""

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
