"""Wrote modules-format1.pt, with commit 34c77a7 and TorchRL 0.15 on the path.

It holds pickled modules, a batch, and what each module gave for it.
"""

from pathlib import Path

import torch
from torchrl.objectives import ValueEstimators

import torchrl_safe as safe
from builders.batches import batch
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_sac
from support import padded, results

torch.manual_seed(0)
actor, critic = masked_actor(safe), reads(mlp(1), "observation", "state_value")
data = padded(batch(actor), [True] * 5 + [False] * 3).exclude("advantage", "value_target")
losses = {
    "GAE": safe.ClipPPOLoss(actor, critic, normalize_advantage=True),
    "TDLambda": safe.KLPENPPOLoss(actor, critic, increment=1, decrement=1),
    "TD1": safe.PPOLoss(actor, critic, loss_mask_key=("collector", "mask")),
    "TD0": safe.MAPPOLoss(actor, critic),
}
for estimator, loss in losses.items():
    loss.make_value_estimator(ValueEstimators[estimator], gamma=0.9)
losses["tokens"] = safe.TokenPPOLoss(actor[0], objective="gspo", entropy_coeff=0.1)
losses["tokens"].set_keys(
    mask=("collector", "mask"),
    tokens="action",
    old_log_prob="action_log_prob",
    advantage="state_value",
)
gae, sac = safe.GAE(gamma=0.9, lmbda=0.8, value_network=critic), build_sac(safe)
one_hot = safe.MaskedOneHotCategorical(data["logits"], mask=data["action_mask"])
stored = {
    "data": data.to_dict(),
    "losses": {name: (loss, results(loss, data)) for name, loss in losses.items()},
    "actor": (actor, actor.get_dist(data.copy()).probs.detach()),
    "estimator": (gae, gae(data.clone())["advantage"]),
    "distribution": (one_hot, one_hot.entropy()),
    "sac": (sac.state_dict(), results(sac, data)),
}
torch.save(stored, Path(__file__).with_name("modules-format1.pt"))
