"""Wrote modules-0.2.0.pt and modules-0.3.0.pt, with 4d75323 or 9495584 and TorchRL 0.15.

Each loss has been called on a padded batch first, so its pickle holds what that left on it.
"""

import contextlib
import pickle
from pathlib import Path

import torch

import torchrl_safe as safe
from builders.batches import batch, q_batch
from builders.continuous import NAMES, build, transitions
from builders.networks import masked_actor, mlp, reads
from builders.q_learning import build_dqn
from support import MASK, padded, results

torch.manual_seed(0)
keep = torch.arange(8) % 3 < 2
actor, critic = masked_actor(safe), reads(mlp(1), "observation", "state_value")
steps = padded(batch(actor), keep).exclude("advantage", "value_target")
cases = {
    "ClipPPOLoss": (safe.ClipPPOLoss(actor, critic, fill="copy"), steps),
    "A2CLoss": (safe.A2CLoss(actor, critic), steps),
    "DQNLoss": (build_dqn(safe, double_dqn=True), padded(q_batch(), keep)),
}
if safe.__version__ == "0.3.0":
    from stored.own_loss import OwnLoss

    rows = padded(transitions(), keep)
    named = rows.copy().rename_key_(MASK, "valid")
    cases |= {name: (build(safe, name), rows) for name in NAMES}
    cases["static"] = build(safe, "DDPGLoss", fill="zeros", loss_mask_key="valid"), named
    cases["skipping"] = safe.PPOLoss(actor, critic, fill="skip"), steps
    cases["cloning"] = safe.BCLoss(actor), steps
    cases["own"] = OwnLoss("agents", loss_mask_key="valid"), named

stored = {}
for name, (loss, data) in cases.items():
    expected = results(loss, data)
    stored[name] = {"data": data.to_dict(), "state": loss.state_dict(), "results": expected}
    with contextlib.suppress(AttributeError, pickle.PicklingError):  # TorchRL's own `vmap` closures
        stored[name]["pickle"] = pickle.dumps(loss)
torch.save(stored, Path(__file__).with_name(f"modules-{safe.__version__}.pt"))
