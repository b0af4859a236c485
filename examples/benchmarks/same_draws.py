"""Run the SAC example with each library's loss, in float64 and on the same random draws.

Both runs sample from our distribution, so no luck separates them, and only the loss can. It takes
the flags of discrete_sac.py, and exits with 1 if the curves part.
"""

import sys
import tempfile
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

import discrete_sac
import torchrl_safe
from shared.run import library, parse


def train(settings: discrete_sac.Settings, impl: str) -> tuple[list[str], dict[str, Any]]:
    """The rows of the curve, and the checkpoint."""
    parts = vars(library(impl)) | {"MaskedCategorical": torchrl_safe.MaskedCategorical}
    with tempfile.TemporaryDirectory() as out:
        torch.manual_seed(settings.seed)
        discrete_sac.main(replace(settings, impl=impl, out=Path(out)), SimpleNamespace(**parts))
        rows = Path(out, "curve.csv").read_text().split()[1:]
        return rows, torch.load(Path(out, "checkpoint.pt"))


def main(settings: discrete_sac.Settings) -> int:
    torch.set_default_dtype(torch.float64)
    (ours, our_state), (theirs, their_state) = train(settings, "safe"), train(settings, "torchrl")
    shared = list(takewhile(lambda pair: pair[0] == pair[1], zip(ours, theirs, strict=False)))
    gaps = [(x - their_state[k]).abs().max() for k, x in our_state.items() if torch.is_tensor(x)]
    print(f"\nThe first {len(shared)} of {len(ours)} points of the curves are identical.")
    print(f"Largest gap in a final weight: {torch.stack(gaps).max():.1e}")
    print(f"verdict: {'the same curve' if ours == theirs else 'apart'}")
    return 0 if ours == theirs else 1


if __name__ == "__main__":
    sys.exit(main(parse(discrete_sac.CARTPOLE, discrete_sac.Settings())))
