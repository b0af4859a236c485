"""One masked batch from Taxi, through TorchRL's discrete SAC loss and through ours."""

import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.objectives import SoftUpdate

from shared.envs import gym_env
from shared.networks import masked_actor, network
from shared.run import library

env, batch = gym_env("Taxi-v4", count=4, seed=0), None
print("The same masked batch and the same weights:")
for impl in ("torchrl", "safe"):
    rl = library(impl)
    torch.manual_seed(0)
    actor = masked_actor(network(env, 6, (16,), nn.ReLU), rl.MaskedCategorical)
    critic = TensorDictModule(network(env, 6, (16,), nn.ReLU), ["observation"], ["action_value"])
    loss = rl.DiscreteSACLoss(actor, critic, action_space="categorical", num_actions=6)
    SoftUpdate(loss, eps=0.995)
    with torch.no_grad():
        batch = env.rollout(8, actor) if batch is None else batch
        terms = "  ".join(f"{name} {value:7.4f}" for name, value in loss(batch).items())
    print(f"  {type(loss).__module__.partition('.')[0]:13}{terms}")
