"""Time torchrl_safe against its peers, side by side, after checking that they agree.

It reports ratios, which depend on the processor, and fails only if a row cannot run or disagrees
with its peer.
"""

import statistics

import torch
import tyro

from common.machine import hardware
from races.distributions import distribution_races
from races.environments import environment_races
from races.estimators import estimator_races
from races.grpo import grpo_races, run_grpo_memory
from races.head import head_races
from races.losses import loss_races
from races.peak_memory import run_memory
from races.race import Race, Settings
from races.recurrent import recurrent_races
from races.skipping import skipping_races
from races.timing import interleave, operations, ratio
from races.tokens import token_races

SOURCES = {
    "distribution": distribution_races,
    "loss": loss_races,
    "skip": skipping_races,
    "recurrent": recurrent_races,
    "estimator": estimator_races,
    "environment": environment_races,
    "tokens": token_races,
    "head": head_races,
    "grpo": grpo_races,
}


def check_agreement(race: Race) -> None:
    # TorchRL's vectorised GAE is a convolution, which cuDNN would round to TF32's ten bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours = race.entries["ours"]()
        for name in race.peers:
            torch.testing.assert_close(race.entries[name](), ours, rtol=race.rtol, atol=race.atol)


def run_race(race: Race, settings: Settings) -> None:
    if not race.is_random:
        check_agreement(race)
    limits = {} if settings.compile else race.limits
    times = interleave(race.entries | limits, settings.rounds, settings.device)
    note = ", ".join(f"{ratio(times['ours'], times[name])} {name}" for name in limits)
    milliseconds = 1e3 * statistics.median(times["ours"])
    for name in race.peers:
        speed_up = ratio(times[name], times["ours"])
        print(f"| {race.title} | {name} | {speed_up} | {milliseconds:.3f} ms | {note} |")


def run_profile(race: Race) -> None:
    entries = race.entries | race.limits
    counts = ", ".join(f"{name} {operations(work)}" for name, work in entries.items())
    print(f"{race.title}: {counts}")


def main(settings: Settings) -> None:
    torch.set_num_threads(settings.threads)
    torch.manual_seed(0)
    if settings.compile:
        torch._dynamo.config.recompile_limit = 64
    print(f"{hardware(settings.device)}, {settings.threads} threads\n")
    races = (
        race for name in settings.sections if name in SOURCES for race in SOURCES[name](settings)
    )
    if settings.profile:
        for race in races:
            run_profile(race)
        return
    print("| Work | Against | Speed-up (quartiles) | Ours | Ours takes |")
    print("|---|---|---|---|---|")
    for race in races:
        run_race(race, settings)
    if "memory" in settings.sections and not settings.compile:
        run_memory(settings)
        run_grpo_memory(settings)
    print("\nverdict: every row ran, and agrees with its peers")


if __name__ == "__main__":
    main(tyro.cli(Settings, description=__doc__))
