"""Draw masked samples in every dtype and size: none may be illegal, and all must follow the law.

Exits with 1 on an illegal sample or a failed chi-squared test.
"""

import itertools
import math
import sys
from dataclasses import dataclass

import torch
import tyro
from scipy.stats import chisquare

from common.machine import default_device, hardware
from common.workloads import random_mask
from torchrl_safe import MaskedCategorical

DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
SIZES = (6, 100, 5000, 250_000)
LEVEL = 0.01 / (len(DTYPES) * len(SIZES))  # 1% for all the tests together


@dataclass
class Settings:
    samples: int = 10_000_000
    """In all, shared equally among the cases."""
    device: str = default_device()


def p_value(counts: torch.Tensor, expected: torch.Tensor) -> float:
    """Neighbours are pooled until each cell expects about 20, which the test needs."""
    cells = ((expected.cumsum(0) - expected) / 20).long().unique(return_inverse=True)[1]
    return float(chisquare(cells.bincount(counts), cells.bincount(expected)).pvalue)


def main(settings: Settings) -> int:
    torch.manual_seed(0)
    count = math.ceil(settings.samples / (len(DTYPES) * len(SIZES)))
    print(f"{hardware(settings.device)}, {count} samples a case\n")
    print("| dtype | Actions | Illegal samples | p |\n|---|---|---|---|")
    holds = True
    for dtype, size in itertools.product(DTYPES, SIZES):
        mask = random_mask(size)
        mask[:3] = torch.tensor([False, True, True])
        logits = (torch.randn(size) - 30).to(dtype).masked_fill(~mask, math.nan)
        dist = MaskedCategorical(logits.to(settings.device), mask=mask.to(settings.device))
        counts = dist.sample((count,)).cpu().bincount(minlength=size)
        illegal = int(counts[~mask].sum())
        expected = (count - illegal) * logits[mask].double().softmax(0)
        p = p_value(counts[mask].double(), expected)
        holds &= illegal == 0 and p > LEVEL
        print(f"| {str(dtype).removeprefix('torch.')} | {size} | {illegal} | {p:.3f} |")
    print(f"\nverdict: {'lawful' if holds else 'not lawful'} (each p must be above {LEVEL:.4f})")
    return 0 if holds else 1


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Settings, description=__doc__)))
