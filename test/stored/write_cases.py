"""Writes modules-<version>.pkl.xz for a release, on TorchRL 0.15. That of 0.4.0 is 1fb8078's.

Each object has been used once first, so its pickle and its `state_dict` hold what that left on it.
"""

import copy
import lzma
import pickle
from pathlib import Path

import torch

import torchrl_safe as safe
from stored.cases import CASES

classes = {name for name in safe.__all__ if isinstance(getattr(safe, name), type)}
classes.remove("PPOTrainer")  # its checkpoint is TorchRL's, of the parts that it is given
assert classes <= CASES.keys(), classes - CASES.keys()

stored = {}
for name, case in CASES.items():
    torch.manual_seed(0)
    built, data = case.build(), case.data()
    case.use(built, data)
    stored[name] = entry = {"data": data.to_dict(), "shape": list(data.shape)}
    if isinstance(built, torch.nn.Module):
        entry["state"] = copy.deepcopy(built.state_dict())
    try:
        entry["pickle"] = pickle.dumps(built)
    except (AttributeError, pickle.PicklingError) as error:  # TorchRL's own `vmap` closures
        print(f"{name} has no pickle: {error}")
    entry["results"] = {key: x.detach().clone() for key, x in case.use(built, data).items()}
path = Path(__file__).with_name(f"modules-{safe.__version__}.pkl.xz")
path.write_bytes(lzma.compress(pickle.dumps(stored)))
