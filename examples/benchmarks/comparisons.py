"""What is compared, and within what margin. The margins are fixed before any run."""

from dataclasses import dataclass

# A share of the span from a random policy's return to the best one's. The share is smaller
# where the curves vary little from seed to seed, since a few seeds can then decide it.
CARTPOLE_MARGIN = 48.0  # 10% of 22 to 500
TAXI_MARGIN = 10.0  # 5% of -200 to 8
FORAGING_MARGIN = 0.05  # 10% of 0.5 to 1
NAVIGATION_MARGIN = 0.11  # 5% of -1.3 to 0.9, from BenchMARL's own MAPPO on a seed not used here


@dataclass(frozen=True)
class Comparison:
    """Two arms, each a module under examples/ with its flags, and the verdict that should come."""

    name: str
    ours: str
    theirs: str
    margin: float
    seeds: int = 10
    expected: str = "match"
    labels: tuple[str, str] = ("torchrl_safe", "TorchRL")

    @property
    def needs_benchmarl(self) -> bool:
        return "benchmarl" in self.ours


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
