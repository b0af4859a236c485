"""The offline and the recurrent example, run briefly."""

import pytest

from shared.envs import TaxiStart, gym_env, make_game
from support import needs_new

pytestmark = needs_new


def two_starts(name, *_):
    taxi, starts = make_game(name), [1, 228]
    return gym_env(name, 2, 0, make=lambda _: TaxiStart(taxi, starts.pop(0)))


def greedy_return(lines):
    return float(lines[-1].removeprefix("greedy return: "))


@pytest.mark.parametrize("algorithm", ["bc", "cql", "iql"])
def test_offline(algorithm, script, monkeypatch, tmp_path):
    """A policy that has learned nothing gets -200. The log here has the very episodes it plays."""
    for name in ("taxi_starts", "gym_env"):
        monkeypatch.setattr(f"shared.envs.{name}", two_starts)
    flags = "--envs 2 --logged-frames 60 --noise 0 --batch-size 60 --updates-per-batch 20 --lr 0.2"
    lines = script(f"offline.py --algorithm {algorithm} --frames 1200 {flags} --out", tmp_path)
    assert greedy_return(lines) > 0
    assert script("offline.py --evaluate", tmp_path)[-1] == lines[-1]


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_recurrent(algorithm, script, tmp_path):
    """Without memory, the best return is 1/3."""
    flags = "--frames 2048 --updates-per-batch 12"
    script(f"recurrent.py --algorithm {algorithm} {flags} --out", tmp_path)
    assert greedy_return(script("recurrent.py --frames 4096 --resume", tmp_path)) > 0.6


@pytest.mark.parametrize(
    "command",
    [
        "recurrent.py --batch-size 333 --algorithm dqn",
        "offline.py --noise 2",
        "offline.py --env CartPole-v1",
    ],
)
def test_a_flag_that_cannot_work_is_refused_by_name(command, script):
    with pytest.raises(SystemExit, match=f"^{command.split()[1]} must be"):
        script(command)
