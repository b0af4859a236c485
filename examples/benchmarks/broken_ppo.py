"""The PPO example with a loss that is wrong on purpose, to show that a verdict can be "differs"."""

from types import SimpleNamespace

import torch
from tensordict import TensorDictBase

import ppo
import torchrl_safe
from shared.run import parse


class ShuffledLoss(torchrl_safe.ClipPPOLoss):
    """Credits each action with another step's advantage."""

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        shuffled = tensordict["advantage"][torch.randperm(len(tensordict))]
        return super().forward(tensordict.copy().set("advantage", shuffled))


if __name__ == "__main__":
    broken = SimpleNamespace(**vars(torchrl_safe) | {"ClipPPOLoss": ShuffledLoss})
    ppo.main(parse(ppo.Settings(), ppo.CARTPOLE), broken)
