"""`python test/check_masks/measure.py 20` runs the tests' two measurements on that many seeds."""

import logging
import sys
import timeit
import warnings
from functools import partial
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "test"), str(ROOT / "examples")]


def main(seeds):
    from test_planted_bugs import BUGS, is_named
    from test_sound_data import TASKS, sound_batches

    from builders.collected import foraging, ppo, taxi
    from torchrl_safe.testing import check_masks

    logging.getLogger("torchrl").setLevel(logging.ERROR)
    for name, rollout, group in (("Taxi", taxi(), ()), ("Foraging", foraging(), ("agents",))):
        for steps in (100_000, 400_000):
            batch, loss = torch.cat([rollout] * (steps // rollout.numel())), ppo(group=group)
            seconds = min(timeit.repeat(partial(check_masks, batch, loss), number=1, repeat=3))
            print(f"{name}, {steps:,} steps: {seconds:.2f} s")

    named, alarms = [], []
    for seed in range(seeds):
        for name, (plant, key, cause) in BUGS.items():
            named.append(is_named(check_masks(*plant(seed)), key, cause))
            if not named[-1]:
                print(f"missed, on seed {seed}: {name}")
        for task in TASKS:
            for name, batch, loss in sound_batches(task, seed):
                alarms.append(bool(findings := check_masks(batch, loss).findings))
                if findings:
                    print(f"false alarm, on seed {seed}: {task}, {name}: {findings[0]}")
    print(f"{sum(named)} of {len(named)} bugs named; {sum(alarms)} of {len(alarms)} false alarms")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    main(int(sys.argv[1]))
