"""The benchmarks' own logic: verdicts, result files, resuming, and the short lock step."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import discrete_sac
import lock_step
import return_curves
import sampling
import shadow
import speed
import torchrl_safe
from comparisons import COMPARISONS, Comparison
from curve_report import report
from equivalence import area, judge
from results import Result
from support import needs_new
from timing import peak_bytes

FRAMES = list(range(100, 2100, 100))


def result(arm="ours", seed=0, height=100.0, noise=2.0, **fields):
    rng = np.random.default_rng([seed, len(arm)])
    curve = (height + noise * rng.normal()) * np.linspace(0, 2, 20) + rng.normal(size=20)
    base = Result("toy", arm, seed, [], {}, {}, "cpu", 1.0, FRAMES, curve.tolist(), 0.0, None)
    return dataclasses.replace(base, **fields)


@pytest.mark.parametrize(
    ("seeds", "height", "noise", "outcome"),
    [
        (10, 100, 2, "match"),
        (10, 70, 2, "differs"),
        (10, 130, 2, "differs"),
        (10, 100, 30, "undecided"),
        (10, 110, 2, "undecided"),
        (4, 100, 0, "undecided"),
    ],
)
def test_verdicts_on_synthetic_curves(seeds, height, noise, outcome, tmp_path, capsys):
    for seed in range(seeds):
        result("ours", seed, height, noise).write(tmp_path / "toy" / f"ours-{seed}.json")
        result("theirs", seed, 100, noise).write(tmp_path / "toy" / f"theirs-{seed}.json")
    is_match = report(tmp_path, [Comparison("toy", "", "", margin=10)], tmp_path / "plot.png")
    assert capsys.readouterr().out.strip().endswith(f"| {outcome} |")
    assert is_match == (outcome == "match")


def test_the_area_and_the_gap():
    assert area([10, 40], [2, 6]) == 5
    assert judge([0, 1, 2, 3, 4, 5, 6, 99], [0] * 8, margin=1).gap == 3.5


def test_a_result_survives_its_file(tmp_path):
    result().write(tmp_path / "a.json")
    assert Result.read(tmp_path / "a.json") == result()
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


@pytest.mark.parametrize(
    "change",
    [{"format": 2}, {"returns": []}, {"returns": ["1"] * 20}, {"extra": 1}, {"arm": "Ours"}],
)
def test_a_file_that_is_no_result_is_named(change, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"format": 1} | vars(result()) | change))
    with pytest.raises(ValueError, match=r"a\.json is not a result"):
        Result.read(tmp_path / "a.json")


def test_the_committed_results_give_the_documented_table(tmp_path, capsys):
    report(return_curves.HERE / "results" / "cpu", list(COMPARISONS), tmp_path / "plot.png")
    page = (Path(__file__).parents[1] / "docs" / "benchmarks.md").read_text(encoding="utf-8")
    assert capsys.readouterr().out in page


@needs_new
def test_a_benchmark_resumes(tmp_path, monkeypatch):
    short = Comparison(
        "toy", "ppo --env CartPole-v1 --frames 2048", "missing_script", margin=1, seeds=1
    )
    monkeypatch.setattr(return_curves, "COMPARISONS", (short,))
    settings = return_curves.Settings(results=tmp_path, device="cpu", jobs=2)
    result("theirs", command=["missing_script"]).write(tmp_path / "toy" / "theirs-0.json")
    assert return_curves.main(settings) == 1, "one seed decides nothing"
    assert Result.read(tmp_path / "toy" / "ours-0.json").settings["frames"] == 2048
    result("theirs", command=["another"]).write(tmp_path / "toy" / "theirs-0.json")
    with pytest.raises(ValueError, match="another command"):
        return_curves.main(settings)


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
    assert shadow.main(settings) == 1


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
