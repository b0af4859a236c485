"""From result files to the table, summary.csv and the plots."""

import csv
import itertools
import json
import math
import os
import pickle
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch

from torchrl_safe.report import ResultError, RunName, add_evaluation, check_archive, read_runs
from torchrl_safe.report import __main__ as command
from torchrl_safe.report.statistics import estimate

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They take most of the time. The test in a new process draws them."""
    monkeypatch.setattr(command, "draw_report", lambda *_: [])


def layout(*returns, arm="mappo", task="3m", seed=0):
    """As BenchMARL writes it, with one evaluation for each 1,000 frames."""
    steps = {
        f"step_{index}": {"step_count": 1000 * index, "agents_return": x, "return": x}
        for index, x in enumerate(returns, start=1)
    }
    return {"smax": {task: {arm: {f"seed_{seed}": {"absolute_metrics": {}, **steps}}}}}


def write(folder, *returns, **names):
    path = folder / str(len(list(folder.iterdir()))) / "run" / "results.json"
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps(layout(*returns, **names)))
    return path


def configure(path, algorithm=(), task=(), model=None, **experiment):
    """BenchMARL's config.pkl, for a run of 2,000 frames."""
    sizes = {f"{kind}_policy_collected_frames_per_batch": 500 for kind in ("on", "off")}
    sizes |= {"max_n_frames": 2000, "max_n_iters": None, "evaluation_interval": 1000, "lr": 1}
    parts = [Namespace(), dict(task), Namespace(**dict(algorithm)), model or Namespace(cells=1), 0]
    parts += [Namespace(**sizes | experiment), Namespace(), []]
    path.with_name("config.pkl").write_bytes(b"".join(map(pickle.dumps, parts)))
    return path


def summary(folder):
    command.main([str(folder)])
    with (folder / "summary.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["arm", "task", "metric", "seeds", "iqm", "low", "high"]
    return {tuple(row[:3]): [float(x) for x in row[3:]] for row in rows}


def middle(scores):
    cut = len(scores) // 4
    return np.mean(sorted(scores)[cut : len(scores) - cut])


def test_a_score_is_the_mean_of_the_last_evaluation_and_a_row_their_iqm(tmp_path, capsys):
    for seed, score in enumerate([1, 2, 4, 6, 100]):
        write(tmp_path, *[[500]] * 10, [score - 1, score + 1], seed=seed)
    rows = summary(tmp_path)
    assert list(rows) == [("mappo", "smax/3m", "return"), ("mappo", "all", "return")]
    assert rows["mappo", "smax/3m", "return"][:2] == [5, 4]
    assert "| smax/3m | mappo | 5     | 4.00 (" in capsys.readouterr().out


@pytest.mark.parametrize("strata", [[[1, 2, 4, 6, 9]], [[0, 1, 2], [10, 20, 70]]])
def test_the_interval_is_that_of_every_possible_resample(strata):
    draws = itertools.product(*(itertools.product(x, repeat=len(x)) for x in strata))
    exact = [middle(list(itertools.chain(*draw))) for draw in draws]
    found = estimate(*strata)
    for end, share in [(found.low, 0.025), (found.high, 0.975)]:
        assert np.quantile(exact, share - 0.006) <= end <= np.quantile(exact, share + 0.006)


def test_each_task_is_scaled_to_its_range_for_the_aggregate(tmp_path):
    for seed in range(2):
        for arm, small, large in [("a", 1, 300), ("b", 0.5, 500)]:
            write(tmp_path, [0], [small], arm=arm, task="small", seed=seed)
            write(tmp_path, [100], [large], arm=arm, task="large", seed=seed)
        write(tmp_path, [0], [0.25], arm="partial", task="small", seed=seed)
    rows = summary(tmp_path)
    assert rows["a", "all", "return"] == rows["b", "all", "return"] == [2, 0.75, 0.75, 0.75]
    assert ("partial", "all", "return") not in rows


def test_one_seed_has_no_interval_and_a_nan_is_never_trimmed(tmp_path, capsys):
    write(tmp_path, [3], arm="once")
    paths = [write(tmp_path, [x], seed=seed) for seed, x in enumerate([1, 2, 3, 4, math.nan])]
    rows = summary(tmp_path)
    np.testing.assert_equal(rows["once", "smax/3m", "return"], [1, 3, math.nan, math.nan])
    assert np.isnan([rows["mappo", task, "return"][1:] for task in ("smax/3m", "all")]).all()
    assert f"{paths[-1]} ends on a return of nan" in capsys.readouterr().err


def test_arms_and_tasks_are_named_by_the_settings_that_differ(tmp_path):
    for options in [
        {"algorithm": {"cooperative": True}},
        {"algorithm": {"cooperative": False}, "train_device": "cuda"},
        {"algorithm": {"cooperative": False, "n_steps": 3}, "task": {"walls": True}, "lr": 1.0},
    ]:
        configure(write(tmp_path, [0], [1]), **options)
    configure(write(tmp_path, [0], [1], arm="qmix", task="8m"), lr=5)
    configure(write(tmp_path, [0], [1], arm="qmix", task="8m"), lr=5, model=torch.nn.Tanh())
    assert {(run.arm, run.task) for run in read_runs(tmp_path)[0]} == {
        ("mappo cooperative=true n_steps=1", "smax/3m"),
        ("mappo cooperative=false n_steps=1", "smax/3m"),
        ("mappo cooperative=false n_steps=3", "smax/3m walls=true"),
        ('qmix model.class="Namespace"', "smax/8m"),
        ('qmix model.class="Tanh"', "smax/8m"),
    }


def test_hydras_copy_of_the_settings_serves_where_the_pickle_was_not_kept(tmp_path):
    for value in ("true", "false"):
        hydra = write(tmp_path, [1]).parents[1] / ".hydra"
        hydra.mkdir()
        (hydra / "config.yaml").write_text(f"algorithm:\n  cooperative: {value}\nseed: 0\n")
    arms = [run.arm for run in read_runs(tmp_path)[0]]
    assert arms == ["mappo cooperative=false", "mappo cooperative=true"]


def test_nothing_that_a_pickle_names_is_called(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    configure(write(tmp_path, [0], [1]), model=MakesAFolder())
    assert len(read_runs(tmp_path)[0]) == 1 and not (tmp_path / "made").exists()


def test_two_runs_of_one_seed_are_refused_by_both_names(tmp_path):
    paths = write(tmp_path, [1]), write(tmp_path, [2])
    with pytest.raises(SystemExit, match=f"{paths[0]} and {paths[1]} each hold seed_0 of mappo"):
        summary(tmp_path)


def test_unfinished_runs_are_named_and_left_out(tmp_path, capsys):
    write(tmp_path, [0], [1])
    behind_its_peers = write(tmp_path, [7], seed=1)
    behind_its_plan = configure(write(tmp_path, [7], arm="qmix"))
    marked = configure(write(tmp_path, [7], [7], arm="vdn"))
    marked.with_name("unfinished").touch()
    unevaluated = configure(write(tmp_path, arm="iql"))
    unevaluated.unlink()
    assert {key[0]: row[:2] for key, row in summary(tmp_path).items()} == {"mappo": [1, 1]}
    notes = capsys.readouterr().err
    for path in (behind_its_peers, behind_its_plan, marked, unevaluated.parent):
        assert f"{path} " in notes


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("}}}}}", "", "Expecting"),
        ("[2]", '["2"]', "must hold numbers, found '2'"),
        ("[2]", "[]", "must hold numbers"),
        ("[2]", "[null]", "must hold numbers"),
        ("2000", "2000.5", "whole number"),
        ("2000", "1000", "two evaluations"),
        ("step_2", "step_1", "twice"),
        ('{"3m"', '{"8m": 3, "3m"', "no run"),
    ],
)
def test_a_damaged_file_is_named(old, new, cause, tmp_path):
    path = write(tmp_path, [1], [2])
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(SystemExit, match=f"{path} is damaged .*{cause}"):
        summary(tmp_path)


def test_damaged_settings_and_folders_without_results_are_named(tmp_path):
    with pytest.raises(SystemExit, match="holds no finished run"):
        summary(tmp_path)
    with pytest.raises(SystemExit, match="nowhere is no folder"):
        summary(tmp_path / "nowhere")
    write(tmp_path, [1]).with_name("config.pkl").write_bytes(b"\x80")
    with pytest.raises(SystemExit, match=r"config\.pkl is damaged"):
        summary(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_among_other_files(encoding, tmp_path, capsys):
    path = write(tmp_path, [2])
    path.write_text(path.read_text(), encoding)
    (tmp_path / "notes.json").write_text('{"to do": ["plot"]}')
    path.with_name("._results.json").write_bytes(b"\0\5")
    assert summary(tmp_path)["mappo", "smax/3m", "return"][1] == 2
    assert "notes.json is not in marl-eval's layout" in capsys.readouterr().err


def test_in_a_new_process_names_stay_text_and_the_plots_are_drawn(tmp_path):
    arms = ["=1+1", 'a,"b"|\n\x1b', "_$x^$"]
    for arm, seed in itertools.product(arms, range(2)):
        write(tmp_path, [0], [seed], arm=arm, seed=seed)
    run = [sys.executable, "-m", "torchrl_safe.report", tmp_path]
    table = subprocess.run(run, capture_output=True, text=True, check=True).stdout
    assert 'a,"b"\\|\\n\\x1b' in table
    for name in ("curves_return.png", "aggregate.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")
    assert {key[0] for key in summary(tmp_path)} == {"'=1+1", 'a,"b"|\\n\\x1b', "_$x^$"}


def test_an_added_evaluation_changes_no_stored_one(tmp_path):
    path, name = write(tmp_path, [1], [2]), RunName("smax", "3m", "mappo", "seed_0")
    before = path.read_bytes()
    add_evaluation(path, name, 2000, {"return": [9]}, 2)
    assert path.read_bytes() == before
    add_evaluation(path, name, 2500, {"return": [3, 5]}, 2)
    assert read_runs(tmp_path)[0][0].curve("return") == {1000: 1, 2000: 2, 2500: 4}


def test_no_flipped_bit_in_a_checkpoint_loads_other_numbers(tmp_path):
    path, weights = tmp_path / "checkpoint.pt", torch.arange(8.0)
    torch.save(weights, path)
    whole, refused = path.read_bytes(), 0
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 16]) + whole[place + 1 :])
        try:
            check_archive(path)
            assert torch.equal(torch.load(path), weights)
        except (ResultError, RuntimeError, pickle.UnpicklingError):
            refused += 1
    assert refused > weights.nbytes
