"""Train the SAC example with our loss, and check it against TorchRL's all along the way.

Two separate runs drift apart from rounding alone. So every 50th update, both losses get the run's
own weights and batch, in float64. It takes the flags of discrete_sac.py, and exits with 1 if a loss
or a gradient differs by 1e-8.
"""

import copy
import itertools
import sys
from types import SimpleNamespace
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.objectives import SoftUpdate

import discrete_sac
import torchrl_safe
from shared.run import finite_total, library, parse

EVERY, TOLERANCE = 50, 1e-8


def build_twin(impl: str, gamma: float, *networks: Any, **options: Any) -> Any:
    rl, (actor, critic) = library(impl), copy.deepcopy(networks)
    actor[-1].distribution_class = rl.MaskedCategorical
    actor[-1].distribution_kwargs = {"neg_inf": -1e9}
    with torch.random.fork_rng():  # or the run would not be that of its seed
        twin = rl.DiscreteSACLoss(actor.double(), critic.double(), **options).double()
    twin.make_value_estimator(gamma=gamma)
    SoftUpdate(twin, eps=0.5)  # never stepped; TorchRL warns without one
    return twin


def loss_and_gradients(twin: Any, source: Any, batch: TensorDictBase) -> torch.Tensor:
    twin.load_state_dict(source.state_dict())
    total = finite_total(twin(batch.apply(lambda x: x.double() if x.is_floating_point() else x)))
    gradients = torch.autograd.grad(total, [p for p in twin.parameters() if p.requires_grad])
    return torch.cat([x.detach().flatten() for x in (total, *gradients)])


def main(settings: discrete_sac.Settings) -> int:
    gaps, updates = [], itertools.count()

    def build_shadowed(*networks: Any, **options: Any) -> Any:
        twins = [build_twin(i, settings.gamma, *networks, **options) for i in ("safe", "torchrl")]

        def compare(loss: Any, inputs: tuple[TensorDictBase]) -> None:
            if next(updates) % EVERY == 0:
                ours, theirs = (loss_and_gradients(twin, loss, *inputs) for twin in twins)
                gaps.append((ours - theirs).abs().max())

        loss = torchrl_safe.DiscreteSACLoss(*networks, **options)
        loss.register_forward_pre_hook(compare)
        return loss

    parts = vars(torchrl_safe) | {"DiscreteSACLoss": build_shadowed}
    discrete_sac.main(settings, SimpleNamespace(**parts))
    if not gaps:
        sys.exit(f"No update ran. Raise --frames to {settings.random_frames} or more.")
    gap = torch.stack(gaps).max().item()
    print(f"\nLargest gap in the loss or a gradient, over {len(gaps)} checks: {gap:.1e}")
    print(f"verdict: {'the same' if gap < TOLERANCE else 'apart'} (tolerance {TOLERANCE:g})")
    return 0 if gap < TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main(parse(discrete_sac.CARTPOLE, discrete_sac.Settings())))
