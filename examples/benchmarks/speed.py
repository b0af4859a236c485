"""Time torchrl_safe against its peers, side by side, after checking that they agree.

Exits with 1 if a target is missed. The targets are floors for the CPU, in eager mode; elsewhere
the ratios are only reported.
"""

import statistics
import sys

import torch
import tyro

from common.machine import hardware
from races.distributions import distribution_races
from races.estimators import estimator_races
from races.grpo import grpo_races, run_grpo_memory
from races.head import head_races
from races.losses import loss_races
from races.peak_memory import run_memory
from races.race import AtMost, Race, Settings
from races.skipping import skipping_races
from races.timing import interleave, operations, ratio
from races.tokens import token_races

SOURCES = {
    "distribution": distribution_races,
    "loss": loss_races,
    "skip": skipping_races,
    "estimator": estimator_races,
    "tokens": token_races,
    "head": head_races,
    "grpo": grpo_races,
}


def judge(ours: list[float], peer: list[float], target: float | AtMost) -> tuple[str, str, bool]:
    """The result and the target as text, and whether the target is reached."""
    if isinstance(target, AtMost):
        median, text = ratio(ours, peer)
        return f"{text} the time", f"at most {target.times:g}×", median <= target.times
    median, text = ratio(peer, ours)
    return text, f"{target:g}×", median >= target


def check_agreement(race: Race) -> None:
    # TorchRL's vectorised GAE is a convolution, which cuDNN would round to TF32's ten bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        ours = race.entries["ours"]()
        for name in race.targets:
            torch.testing.assert_close(race.entries[name](), ours, rtol=race.rtol, atol=race.atol)


def run_race(race: Race, settings: Settings) -> bool:
    if not race.is_random:
        check_agreement(race)
    limits = {} if settings.compile else race.limits
    rounds = min(settings.rounds, race.max_rounds)
    times = interleave(race.entries | limits, rounds, settings.device)
    note = ", ".join(f"{ratio(times['ours'], times[name])[1]} {name}" for name in limits)
    milliseconds, is_met = 1e3 * statistics.median(times["ours"]), True
    for name, target in race.targets.items():
        text, goal, is_reached = judge(times["ours"], times[name], target)
        if not settings.has_targets:
            goal, is_reached = "", True
        goal += "" if is_reached else ", missed"
        print(f"| {race.title} | {name} | {text} | {goal} | {milliseconds:.3f} ms | {note} |")
        is_met &= is_reached
    return is_met


def run_profile(race: Race) -> None:
    entries = race.entries | race.limits
    counts = ", ".join(f"{name} {operations(work)}" for name, work in entries.items())
    print(f"{race.title}: {counts}")


def main(settings: Settings) -> int:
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
        return 0
    print("| Work | Against | Speed-up (quartiles) | Target | Ours | Ours takes |")
    print("|---|---|---|---|---|---|")
    met = [run_race(race, settings) for race in races]
    if "memory" in settings.sections and not settings.compile:
        met += [run_memory(settings), run_grpo_memory(settings)]
    if not settings.has_targets:
        print("\nverdict: the entries agree, and no target applies")
        return 0
    print(f"\nverdict: {'every target met' if all(met) else 'a target was missed'}")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main(tyro.cli(Settings, description=__doc__)))
