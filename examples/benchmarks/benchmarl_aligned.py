"""The BenchMARL example, without the two ways in which our masked MASAC differs on purpose.

BenchMARL gives an illegal action a logit of -18, and so a small probability, where ours has none.
And our automatic target entropy counts the legal actions, where TorchRL's counts all.
"""

import math
import runpy
from typing import Any

from benchmarl.algorithms import masac
from torchrl import modules

TARGET_ENTROPY = 0.2 * math.log(6)  # BenchMARL's automatic one, for the six foraging actions


class ExactCategorical(modules.MaskedCategorical):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options | {"neg_inf": -1e9})


if __name__ == "__main__":
    build = masac.Masac.__init__
    masac.Masac.__init__ = lambda self, **options: build(
        self, **options | {"target_entropy": TARGET_ENTROPY}
    )
    masac.MaskedCategorical = ExactCategorical
    runpy.run_module("benchmarl_experiment", run_name="__main__", alter_sys=True)
