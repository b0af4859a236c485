"""Train ours and TorchRL's losses from the same weights on the same batches, in float64.

Exits with 1 if any loss or weight comes apart by 1e-8.
"""

import sys
from dataclasses import dataclass

import torch
import tyro
from tensordict import TensorDict
from torchrl.objectives import multiagent

import torchrl_safe
from common.machine import default_device, hardware
from common.workloads import LOSSES, build_actor, build_loss, record_team_batch, total

TOLERANCE = 1e-8
ROWS, PADDING = 48, 16


@dataclass
class Settings:
    steps: int = 1000
    losses: tuple[str, ...] = LOSSES
    device: str = default_device()


def with_poisoned_padding(batch: TensorDict) -> TensorDict:
    padding = batch[:PADDING].apply(lambda x: x * torch.nan if x.is_floating_point() else x * False)
    keep = torch.arange(ROWS + PADDING, device=batch["action"].device) < ROWS
    return torch.cat([batch, padding]).set(("collector", "mask"), keep)


def largest_gaps(name: str, is_masked: bool, settings: Settings) -> tuple[float, float]:
    """In the losses and in the weights, over all the steps."""
    ours, theirs = build_loss(name, torchrl_safe, 32), build_loss(name, None, 32, neg_inf=-1e9)
    actor, legal = build_actor(torchrl_safe, 32), 0.5 if is_masked else 1.0
    recorded = [record_team_batch(actor, ROWS, legal).to(settings.device) for _ in range(20)]
    inputs = {
        ours: [with_poisoned_padding(b) for b in recorded] if is_masked else recorded,
        theirs: recorded,
    }
    optimizers = {
        loss: torch.optim.Adam(loss.to(settings.device).parameters(), 3e-4) for loss in inputs
    }

    gaps = torch.zeros(2, device=settings.device)
    for step in range(settings.steps):
        values, weights = [], []
        for loss, batches in inputs.items():
            out = loss(batches[step % len(batches)].copy())
            optimizers[loss].zero_grad()
            total(out).backward()
            optimizers[loss].step()
            if hasattr(loss, "updater"):
                loss.updater.step()
            values.append(torch.stack([out[k] for k in sorted(out.keys()) if k.startswith("loss")]))
            weights.append(torch.nn.utils.parameters_to_vector(loss.parameters()))
        now = [(a - b).detach().abs().max() for a, b in (values, weights)]
        gaps = torch.maximum(gaps, torch.stack(now))  # a NaN stays
    return gaps[0].item(), gaps[1].item()


def main(settings: Settings) -> int:
    if settings.steps < 1:
        sys.exit(f"--steps must be 1 or more, found {settings.steps}.")
    if not settings.losses or set(settings.losses) - set(LOSSES):
        sys.exit(f"--losses accepts {list(LOSSES)}, found {list(settings.losses)}.")
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    print(f"{hardware(settings.device)}, {settings.steps} steps\n")
    print("| Loss | Batches | Largest gap in a loss | Largest gap in a weight |")
    print("|---|---|---|---|")
    holds = True
    for name in settings.losses:
        if name in ("MAPPOLoss", "IPPOLoss") and not hasattr(multiagent, name):
            continue
        for is_masked in (False, True):
            gaps = largest_gaps(name, is_masked, settings)
            holds &= all(gap < TOLERANCE for gap in gaps)
            kind = "action masks, NaN padding" if is_masked else "nothing masked"
            print(f"| `{name}` | {kind} | {gaps[0]:.1e} | {gaps[1]:.1e} |", flush=True)
    print(f"\nverdict: {'in lock step' if holds else 'apart'} (tolerance {TOLERANCE:g})")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Settings, description=__doc__)))
