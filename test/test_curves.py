"""The return curves and the twin runs: verdicts, result files, resuming and stopping."""

import dataclasses
import json
import math
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import draw_docs
import return_curves
import twin_arm
import twin_runs
from reports import smax_report, twin_report
from reports.curve_report import report
from reports.equivalence import area, judge
from support import needs_new
from torchrl_safe.report import read_runs
from training.comparisons import COMPARISONS, TWINS, Comparison, choose
from training.results import ARMS, HOME, Result, run_path
from training.runner import weights_hash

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
    result(weights="abc").write(tmp_path / "a.json")
    assert Result.read(tmp_path / "a.json") == result(weights="abc")
    assert [path.name for path in tmp_path.iterdir()] == ["a.json"]


def test_a_file_of_format_1_is_read_whole():
    path = Path(__file__).parent / "stored" / "result-format1.json"
    assert {"format": 1} | vars(Result.read(path)) == json.loads(path.read_text()) | {
        "weights": None
    }


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"format": 3}, "format is 3"),
        ({"returns": []}, "as many returns"),
        ({"returns": ["1"] * 20}, "finite numbers"),
        ({"returns": [math.nan] * 20}, "finite numbers"),
        ({"extra": 1}, "extra"),
        ({"arm": "Ours"}, "arm is 'Ours'"),
        ({"arm": "theirs"}, "unlike its name"),
        ({"seed": 0}, "unlike its name"),
        ({"seed": "1"}, "seed must be int"),
        ({"seed": 1.0}, "seed must be int"),
        ({"seed": True}, "seed must be int"),
        ({"comparison": "other"}, "belongs to 'other'"),
        ({"command": ["ppo"]}, "another command"),
        ({"settings": {"seed": 0}}, "--seed 0, not 1"),
        ({"settings": None}, "settings must be dict"),
        ({"frames": FRAMES[::-1]}, "1900 follows 2000"),
        ({"frames": [100, *FRAMES[:-1]]}, "100 follows 100"),
        ({"frames": [-5, *FRAMES[1:]]}, "-5 follows 0"),
    ],
)
def test_a_file_that_cannot_be_used_is_named(change, reason, tmp_path):
    (tmp_path / "toy").mkdir()
    fields = {"format": 2} | vars(result(seed=1)) | change
    (tmp_path / "toy" / "ours-1.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match=rf"ours-1\.json is not a result.*{reason}"):
        report(tmp_path, [Comparison("toy", "", "", margin=10)], tmp_path / "plot.png")


def test_taxis_results_do_not_pass_for_cartpoles(tmp_path):
    shutil.copytree(HOME / "cpu" / "ppo-taxi", tmp_path / "ppo-cartpole")
    settings = return_curves.Settings(only=("ppo-cartpole",), arms=(), results=tmp_path)
    with pytest.raises(ValueError, match=r"ours-0\.json .* belongs to 'ppo-taxi'"):
        return_curves.main(settings)


@needs_new
def test_the_docs_agree_with_the_committed_results(tmp_path):
    page = tmp_path / "benchmarks.md"
    text = draw_docs.PAGE.read_text("utf-8")
    page.write_text(text.replace("| identical |", "| stale |"), "utf-8")
    draw_docs.main(draw_docs.Settings(page=page))
    assert page.read_text("utf-8") == text, "run `make figures`"
    assert {plot.stem for plot in tmp_path.glob("*.png")} == {
        "twin_runs",
        "return_curves",
        "smax",
        "batches",
    }


def test_the_win_rates_in_sentences_are_those_of_the_stored_runs():
    def score(folder, arm, task):
        runs, _ = read_runs(HOME / "cpu" / folder)
        return smax_report.score([x for x in runs if (x.arm, x.task) == (arm, f"smax/{task}")])

    page = draw_docs.PAGE.read_text("utf-8")
    assert f"{score('smax-multi-step', 'safeqmix', '2s3z')} there" in page
    readme = " ".join((draw_docs.PAGE.parents[1] / "README.md").read_text("utf-8").split())
    mappo, qmix = (
        [score(f"smax/{name}", arm, task).split()[0] for arm in (f"safe{name}", name)]
        for name, task in [("mappo", "3s5z"), ("qmix", "2s3z")]
    )
    assert "MAPPO wins {} of its battles on 3s5z to BenchMARL's {},".format(*mappo) in readme
    assert "QMIX {} on 2s3z to its {} ".format(*qmix) in readme


@needs_new
def test_a_benchmark_resumes(tmp_path, monkeypatch):
    pytest.importorskip("ppo")
    short = Comparison(
        "toy", "ppo --env CartPole-v1 --frames 2048", "missing_script", margin=1, seeds=1
    )
    monkeypatch.setattr(return_curves, "COMPARISONS", (short,))
    settings = return_curves.Settings(results=tmp_path, device="cpu", jobs=2)
    result("theirs", command=["missing_script"]).write(tmp_path / "toy" / "theirs-0.json")
    assert return_curves.main(settings) == 1, "one seed decides nothing"
    assert Result.read(tmp_path / "toy" / "ours-0.json").settings["frames"] == 2048
    (tmp_path / "toy" / "theirs-0.json").unlink()
    with pytest.raises(ValueError, match="missing_script failed"):
        return_curves.main(settings)
    result("theirs", command=["another"]).write(tmp_path / "toy" / "theirs-0.json")
    with pytest.raises(ValueError, match="another command"):
        return_curves.main(settings)


@needs_new
@pytest.mark.skipif(os.name != "posix", reason="it sends SIGTERM")
def test_a_terminated_benchmark_ends_its_children(tmp_path):
    note, python = tmp_path / "pid", tmp_path / "python"
    python.write_text(f"#!/bin/sh\necho $$ > '{note}.new'; mv '{note}.new' '{note}'; exec sleep 60")
    python.chmod(0o755)
    flags = ["--only", "mappo-foraging", "--benchmarl-python", python, "--results", tmp_path]
    with subprocess.Popen([sys.executable, twin_runs.__file__, *flags]) as benchmark:
        while not note.exists():
            assert benchmark.poll() is None
            time.sleep(0.1)
        benchmark.terminate()
    assert benchmark.returncode == 143
    with pytest.raises(ProcessLookupError):
        os.kill(int(note.read_text()), 0)
    assert not list(tmp_path.rglob("*.json"))


def write_twin(folder, name, seed=0, **theirs):
    (twin,) = choose(TWINS, [name])
    for arm, changes in zip(ARMS, ({}, theirs), strict=True):
        fields = {"frames": [10, 20, 30], "returns": [1.0, 2.0, 3.0], "weights": "abc"} | changes
        run = result(arm, seed, comparison=name, command=getattr(twin, arm).split(), **fields)
        run.write(run_path(folder / "twins", twin, arm, seed))


def twin_settings(folder, *names, **options):
    options = {"results": folder, "device": "cpu", "plot": folder / "plot.png"} | options
    return twin_runs.Settings(only=names, **options)


@pytest.mark.parametrize(
    ("theirs", "verdict"),
    [
        ({}, "identical"),
        ({"returns": [1.0, math.nextafter(2, 3), 9.0]}, "parts at frame 20"),
        ({"frames": [10, 15, 30]}, "parts at frame 15"),
        ({"frames": [10, 20], "returns": [1.0, 2.0]}, "parts at frame 30"),
        ({"frames": [], "returns": [], "stopped": "Stopped"}, "not finite"),
    ],
)
def test_a_twins_verdict(theirs, verdict, tmp_path, capsys):
    for name, passes in (("ppo-taxi", "identical"), ("control-1-percent", "parts")):
        write_twin(tmp_path, name, **theirs)
        assert (twin_runs.main(twin_settings(tmp_path, name)) == 0) == verdict.startswith(passes)
        assert f"| {verdict} |" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("weights", "shown"), [("abc", "bit-equal"), ("abd", "differ"), (None, "-")]
)
def test_the_final_weights_are_shown_beside_the_verdict(weights, shown, tmp_path, capsys):
    write_twin(tmp_path, "ppo-taxi", weights=weights)
    twin_runs.main(twin_settings(tmp_path, "ppo-taxi"))
    assert f"| identical | {shown} |" in capsys.readouterr().out


def test_only_an_identical_twin_settles_what_is_undecided(tmp_path):
    def passes(gap):
        (comparison,) = choose(COMPARISONS, ["ppo-taxi"])
        for seed in range(6):
            for arm, height in zip(ARMS, (100 + gap, 100), strict=True):
                fields = {"comparison": "ppo-taxi", "command": getattr(comparison, arm).split()}
                result(arm, seed, height, **fields).write(run_path(tmp_path, comparison, arm, seed))
        return report(tmp_path, [comparison], tmp_path / "plot.png")

    write_twin(tmp_path, "sac-taxi")
    assert not passes(gap=10), "at the margin, so undecided"
    write_twin(tmp_path, "ppo-taxi")
    assert passes(gap=10)
    assert not passes(gap=50), "it differs"
    write_twin(tmp_path, "ppo-taxi", seed=1, returns=[1.0, 2.0, 4.0])
    assert not passes(gap=10)


def test_a_fresh_run_keeps_nothing_of_its_own_seed(tmp_path):
    for seed in (0, 1):
        write_twin(tmp_path, "mappo-foraging", seed)
    settings = twin_settings(tmp_path, "mappo-foraging", fresh=True, benchmarl_python="false")
    with pytest.raises(ValueError, match="failed"):
        twin_runs.main(settings)
    assert {path.stem for path in tmp_path.rglob("*.json")} == {"ours-1", "theirs-1"}


def test_the_hash_sees_the_last_bit_of_a_weight(tmp_path):
    def hashed(**weights):
        state = {name: torch.tensor(x, dtype=torch.float64) for name, x in weights.items()}
        torch.save(state, tmp_path / "checkpoint.pt")
        return weights_hash(tmp_path / "checkpoint.pt")

    assert hashed(a=1, b=2) == hashed(b=2, a=1) != hashed(a=1, b=math.nextafter(2, 3))


def test_the_twins_sampler_follows_the_probabilities():
    probs = torch.tensor([[0, 0.25, 0, 0.75, 0], [0.5, 0, 0, 0, 0.5]])
    actions = twin_arm.draw(torch.distributions.Categorical(probs), (20_000,))
    shares = torch.nn.functional.one_hot(actions, 5).float().mean(0)
    torch.testing.assert_close(shares, probs, rtol=0.04, atol=0)


def short_twin(name, frames, folder):
    pytest.importorskip("ppo")  # the examples' packages, which a child would fail without
    assert twin_runs.main(twin_settings(folder, name, frames=frames)) == 0
    (twin,) = choose(TWINS, [name])
    (pair,) = twin_report.twin_pairs(folder, twin_runs.shortened(twin, frames))
    assert (pair[0].weights != pair[1].weights) == twin.is_control
    return twin_report.verdict_on(*pair)


@needs_new
def test_a_short_twin_is_identical(tmp_path):
    assert short_twin("sac-taxi", 4000, tmp_path) == "identical"


@needs_new
def test_a_coefficient_that_is_1_percent_off_parts_the_curves(tmp_path):
    assert short_twin("control-1-percent", 6144, tmp_path).startswith("parts at frame")


def test_a_short_twin_is_identical_under_benchmarl(tmp_path):
    pytest.importorskip("benchmarl")
    assert short_twin("mappo-navigation", 3000, tmp_path) == "identical"
