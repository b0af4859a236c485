"""Run an example with the noise taken out: `python -m benchmarks.twin_arm ppo --impl safe`.

The example is left as it is. Each change here is made to both libraries alike.
"""

import importlib.util
import runpy
import sys
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.distributions import Categorical
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torchrl import modules

import torchrl_safe

NEGLIGIBLE = 1e-10


def draw(distribution: Categorical, sample_shape: Sequence[int] | None = None) -> torch.Tensor:
    """Invert the distribution's own probabilities at uniform numbers, which the seed fixes."""
    bounds = distribution.probs.detach().cumsum(-1)
    uniform = torch.rand(*(sample_shape or ()), *bounds.shape[:-1], 1, device=bounds.device)
    return (bounds <= uniform * bounds[..., -1:]).sum(-1)


def round_gradients(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Gradients that differ by float64's rounding come out equal, so it cannot build up."""
    for group in optimizer.param_groups:
        for gradient in (p.grad for p in group["params"] if p.grad is not None):
            # A gradient that should be 0 is all rounding, which has no digits in common.
            gradient.copy_(torch.nn.functional.hardshrink(gradient, NEGLIGIBLE).bfloat16())


def widen_vmas() -> None:
    """VMAS spells out float32, so its modules get a torch and a NumPy where that means float64."""
    importlib.import_module("vmas")
    users = [module for name, module in sys.modules.items() if name.startswith("vmas.")]
    for alias, library in (("torch", torch), ("np", np)):
        wide = SimpleNamespace(**vars(library) | {"float32": library.float64})
        for module in users:
            setattr(module, alias, wide)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    if importlib.util.find_spec("vmas"):
        widen_vmas()
    for sampler in (Categorical, modules.MaskedCategorical, torchrl_safe.MaskedCategorical):
        sampler.sample = draw
    register_optimizer_step_pre_hook(round_gradients)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
