"""What is compared, and within what margin. The margins are fixed before any run."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

# A share of the span from a random policy's return to the best one's. The share is smaller
# where the curves vary little from seed to seed, since a few seeds can then decide it.
CARTPOLE_MARGIN = 48.0  # 10% of 22 to 500
TAXI_MARGIN = 10.0  # 5% of -200 to 8
FORAGING_MARGIN = 0.05  # 10% of 0.5 to 1
NAVIGATION_MARGIN = 0.11  # 5% of -1.3 to 0.9, from BenchMARL's own MAPPO on a seed not used here

Chosen = TypeVar("Chosen", bound="Pair")


@dataclass(frozen=True)
class Pair:
    """Two arms, each a module under examples/ with its flags."""

    name: str
    ours: str
    theirs: str

    @property
    def needs_benchmarl(self) -> bool:
        return "benchmarl" in self.ours


@dataclass(frozen=True)
class Comparison(Pair):
    """Arms that run freely over many seeds, and the verdict that should come."""

    margin: float
    seeds: int = 10
    expected: str = "match"
    labels: tuple[str, str] = ("torchrl_safe", "TorchRL")


@dataclass(frozen=True)
class Twin(Pair):
    """Arms that run once, with the noise taken out. Only a control should part."""

    is_control: bool = False


def _both(
    name: str, command: str, margin: float, workaround: str = "", seeds: int = 10
) -> Comparison:
    theirs = f"{command} --impl torchrl {workaround}".strip()
    return Comparison(name, f"{command} --impl safe", theirs, margin, seeds)


COMPARISONS = (
    _both("sac-cartpole", "discrete_sac --env CartPole-v1", CARTPOLE_MARGIN, seeds=20),
    _both("ppo-cartpole", "ppo --env CartPole-v1", CARTPOLE_MARGIN),
    _both("ppo-taxi", "ppo --env Taxi-v4", TAXI_MARGIN),
    _both("sac-taxi", "discrete_sac --env Taxi-v4", TAXI_MARGIN, "--neg-inf=-1e9"),
    *(
        _both(
            f"{algorithm}-{task}",
            f"benchmarl_experiment --algorithm {algorithm} --env {env}",
            margin,
            seeds=30 if (algorithm, task) == ("masac", "navigation") else 5,
        )
        for task, env, margin in (
            ("navigation", "navigation", NAVIGATION_MARGIN),
            ("foraging", "Foraging-5x5-2p-1f-v3", FORAGING_MARGIN),
        )
        for algorithm in ("mappo", "masac")
    ),
    Comparison(
        "sac-taxi-unpatched",
        "discrete_sac --env Taxi-v4 --impl safe",
        "discrete_sac --env Taxi-v4 --impl torchrl",
        TAXI_MARGIN,
        seeds=1,
        expected="TorchRL not finite",
    ),
    Comparison(
        "broken-control",
        "benchmarks.broken_ppo --env CartPole-v1",
        "ppo --env CartPole-v1 --impl torchrl",
        CARTPOLE_MARGIN,
        seeds=5,
        expected="differs",
        labels=("shuffled advantages", "TorchRL"),
    ),
)


def _twin(name: str, command: str, ours: str = "", theirs: str = "") -> Twin:
    both = f"benchmarks.twin_arm {command} --impl"
    arms = f"{both} safe {ours}".strip(), f"{both} torchrl {theirs}".strip()
    return Twin(name, *arms, is_control=name.startswith("control"))


# They start in this order, so the longest are first. A twin needs no comparison of its name.
TWINS = (
    _twin("sac-cartpole", "discrete_sac --env CartPole-v1"),
    _twin("masac-navigation", "benchmarl_experiment --algorithm masac --env navigation"),
    _twin(
        "masac-continuous", "benchmarl_experiment --algorithm masac --env navigation --continuous"
    ),
    _twin("maddpg-navigation", "benchmarl_experiment --algorithm maddpg --env navigation"),
    _twin("masac-foraging", "benchmarks.benchmarl_aligned --algorithm masac"),
    _twin("mappo-navigation", "benchmarl_experiment --algorithm mappo --env navigation"),
    _twin("mappo-foraging", "benchmarl_experiment --algorithm mappo"),
    _twin("qmix-foraging", "benchmarl_experiment --algorithm qmix"),
    _twin("vdn-foraging", "benchmarl_experiment --algorithm vdn"),
    _twin("iql-foraging", "benchmarl_experiment --algorithm iql"),
    _twin("sac-taxi", "discrete_sac --env Taxi-v4", theirs="--neg-inf=-1e9"),
    _twin("ppo-taxi", "ppo --env Taxi-v4"),
    _twin("ppo-cartpole", "ppo --env CartPole-v1"),
    _twin("control-unaligned", "benchmarl_experiment --algorithm masac"),
    _twin("control-1-percent", "ppo --env CartPole-v1", ours="--clip-epsilon 0.202"),
)


def check_names(flag: str, given: Iterable[str], accepted: Collection[str]) -> None:
    if unknown := set(given) - set(accepted):
        raise ValueError(f"--{flag} accepts {list(accepted)}, found {sorted(unknown)}.")


def choose(pairs: Sequence[Chosen], only: Collection[str]) -> list[Chosen]:
    check_names("only", only, [pair.name for pair in pairs])
    return [pair for pair in pairs if pair.name in only or not only]
