"""The benchmarks that train no example for its curve: lock step, shadow, sampling and speed."""

import dataclasses

import pytest
import torch

import discrete_sac
import lock_step
import sampling
import shadow
import speed
import torchrl_safe
from races.timing import peak_bytes
from support import needs_new


@pytest.mark.usefixtures("float64")
def test_the_lock_step_holds_and_can_fail(monkeypatch):
    settings = lock_step.Settings(steps=15, device="cpu")
    assert lock_step.main(settings) == 0

    class Nudged(torchrl_safe.PPOLoss):
        def forward(self, tensordict):
            return super().forward(tensordict) * (1 + 1e-6)

    monkeypatch.setattr(torchrl_safe, "PPOLoss", Nudged)
    assert max(lock_step.largest_gaps("PPOLoss", False, settings)) > lock_step.TOLERANCE


@needs_new
def test_the_shadow_holds_and_can_fail(monkeypatch, tmp_path):
    sizes = {"frames": 400, "frames_per_batch": 100, "random_frames": 100, "updates_per_batch": 30}
    settings = dataclasses.replace(discrete_sac.CARTPOLE, hidden=(16,), out=tmp_path, **sizes)
    assert shadow.main(settings) == 0

    class SlightlyOff(torchrl_safe.DiscreteSACLoss):
        def forward(self, tensordict):
            return super().forward(tensordict) * 1.0001

    monkeypatch.setattr(torchrl_safe, "DiscreteSACLoss", SlightlyOff)
    assert shadow.main(dataclasses.replace(settings, overwrite=True)) == 1


def test_the_sampling_check_holds_and_can_fail():
    assert sampling.main(sampling.Settings(device="cpu")) == 0
    expected = torch.full((1000,), 10.0, dtype=torch.float64)
    assert (
        sampling.p_value(expected * torch.linspace(0, 2, 1000, dtype=torch.float64), expected)
        < 1e-6
    )


def test_the_unguarded_formula_does_the_work_that_it_is_a_limit_for():
    races = [race for race in speed.distribution_races(speed.Settings(device="cpu")) if race.limits]
    assert len(races) == 2
    for race in races:
        torch.testing.assert_close(
            race.limits["the unguarded formula"](), race.entries["TorchRL"]()
        )


def test_the_speed_benchmarks_entries_agree():
    for race in speed.loss_races(speed.Settings(device="cpu")):
        torch.testing.assert_close(race.entries["ours"](), race.entries["TorchRL"]())
    assert peak_bytes(lambda: [torch.ones(1000).sum() for _ in range(3)], "cpu") in range(
        4000, 4100
    )


def test_a_slow_row_passes_and_one_that_disagrees_fails(monkeypatch, capsys):
    def races(*results):
        entries = {"ours": lambda: results[0], "peer": lambda: results[1]}
        return {"loss": lambda _: [speed.Race("toy", entries)]}

    monkeypatch.setattr(speed, "interleave", lambda *_: {"ours": (4.0, 4.0), "peer": (1.0, 1.0)})
    settings = speed.Settings(("loss",), "cpu", threads=1)
    monkeypatch.setattr(speed, "SOURCES", races(1, 1))
    speed.main(settings)
    assert "| toy | peer | 0.25×" in capsys.readouterr().out
    monkeypatch.setattr(speed, "SOURCES", races(1, 2))
    with pytest.raises(AssertionError, match="not close"):
        speed.main(settings)
