"""The values that each flag accepts, in whichever script has it."""

import math
import sys
from typing import Any

import torch

COUNT = ("1 or more", lambda x: x >= 1)
POSITIVE = ("a finite number above 0", lambda x: 0 < x < math.inf)
NON_NEGATIVE = ("a finite number, 0 or more", lambda x: 0 <= x < math.inf)
SHARE = ("between 0 and 1", lambda x: 0 <= x <= 1)


def _is_usable(device: str) -> bool:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError):
        return False
    return True


RANGES = {
    "alpha": NON_NEGATIVE,
    "batch_size": COUNT,
    "checkpoint_every": COUNT,
    "clip_epsilon": ("above 0 and below 1", lambda x: 0 < x < 1),
    "device": ("a device of this machine, such as cpu", _is_usable),
    "entropy_coeff": NON_NEGATIVE,
    "envs": COUNT,
    "epochs": COUNT,
    "features": COUNT,
    "evaluate_every": COUNT,
    "export": (
        "a .onnx or .pt2 file in a folder that exists",
        lambda path: path.suffix in (".onnx", ".pt2") and path.parent.is_dir(),
    ),
    "frames": COUNT,
    "frames_per_batch": COUNT,
    "gae_lambda": SHARE,
    "games": COUNT,
    "gamma": SHARE,
    "hidden": ("sizes of 1 or more", lambda sizes: all(size >= 1 for size in sizes)),
    "logged_frames": COUNT,
    "jobs": COUNT,
    "lr": NON_NEGATIVE,
    "machines": COUNT,
    "max_grad_norm": ("above 0", lambda x: x > 0),
    "n_steps": COUNT,
    "neg_inf": ("below 0", lambda x: x < 0),
    "noise": SHARE,
    "polyak": SHARE,
    "random_frames": NON_NEGATIVE,
    "reward_scale": POSITIVE,
    "seed": ("0 or more, and below 2**63", lambda x: 0 <= x < 2**63),
    "slice_len": COUNT,
    "target_entropy_weight": SHARE,
    "threads": COUNT,
    "updates_per_batch": COUNT,
    "width": COUNT,
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def check_ranges(settings: dict[str, Any]) -> None:
    is_sac = settings.get("algorithm", "sac").endswith("sac")  # which takes alpha's logarithm
    for name, (accepted, holds) in (RANGES | ({"alpha": POSITIVE} if is_sac else {})).items():
        if (value := settings.get(name)) is not None and not holds(value):
            sys.exit(f"{flag(name)} must be {accepted}, found {value}.")
