"""No run is lost to another run, or to a full disk."""

import errno
import json
import os
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from torchrl_safe.report import read_runs

PPO = "ppo.py --env CartPole-v1 --envs 4 --frames 100 --frames-per-batch 100 --hidden 8"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def test_a_run_is_replaced_only_on_request(script):
    script(f"{PPO} --out run")
    script("ppo.py --resume run --out other")
    Path("run/notes.txt").write_text("mine")
    first = contents("run")
    for command in (f"{PPO} --seed 1 --out run", "ppo.py --resume other --out run"):
        with pytest.raises(SystemExit, match=r"already holds a run.*--overwrite"):
            script(command)
    assert contents("run") == first

    with pytest.raises(SystemExit, match="not finite"):
        script("discrete_sac.py --impl torchrl --out run --overwrite")
    assert {path.name for path in contents("run")} == {"notes.txt", "run.json"}
    assert len(list(Path("run/tensorboard").iterdir())) == 1


def test_the_same_command_twice_keeps_both_runs(script):
    script(PPO)
    folder = Path("runs/ppo-CartPole-v1-safe-seed0")
    first = contents(folder)
    assert script(PPO)[-2].endswith(f"{folder}-2")
    assert contents(folder) == first


def test_a_full_disk_leaves_every_file_whole(script, monkeypatch):
    """A resumed run writes six files. The disk fills up at each in turn."""
    script(f"{PPO} --out run")

    def fsync(descriptor):
        if not next(left):
            os.ftruncate(descriptor, 3)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    for room in range(6):
        before, left = contents("run"), iter(range(room, -1, -1))
        with pytest.raises(SystemExit, match=r"Could not write .*No space left"):
            script(f"ppo.py --resume run --frames {200 + 100 * room}")
        after = contents("run")
        assert after.keys() == before.keys()
        assert sum(after[path] != before[path] for path in before) == room


def test_a_wrong_type_in_run_json_is_refused_by_name(script):
    script(f"{PPO} --out run")
    about = Path("run/run.json")
    settings = json.loads(about.read_text())["settings"]
    for name, value in {"envs": "4", "hidden": [8, None], "env": None, "impl": "x"}.items():
        about.write_text(json.dumps({"settings": settings | {name: value}}))
        with pytest.raises(SystemExit, match=f"are damaged: {name} is"):
            script("ppo.py --evaluate run")
    about.write_text('{"settings": [1]}')
    with pytest.raises(SystemExit, match=r"run\.json is damaged"):
        script("ppo.py --evaluate run")


@pytest.mark.parametrize(
    ("files", "again"),
    [
        (1, f"{PPO} --out run"),
        (2, f"{PPO} --out run"),
        (2, "ppo.py --resume run"),
        (3, "ppo.py --resume run"),
    ],
)
def test_a_run_that_was_killed_early_starts_again(files, again, script, monkeypatch):
    """It has written two files before its first checkpoint, and three halfway through that."""

    def fsync(_):
        if not next(left):
            raise KeyboardInterrupt

    script(f"{PPO} --out unbroken")
    left = iter(range(files, -1, -1))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", fsync)
        script(f"{PPO} --out run")
    with pytest.raises(SystemExit, match="--resume run"):
        script(f"{PPO} --seed 1 --out run")
    script(again)
    for name in ("curve.csv", "checkpoint.pt", "results.json"):
        assert Path("run", name).read_bytes() == Path("unbroken", name).read_bytes()


def test_a_folder_that_is_in_use_is_refused_at_once(script):
    script(f"{PPO} --out run")
    before = contents("run")
    with FileLock("run/.lock"):  # as another process holds it
        for command in ("ppo.py --resume run --frames 200", f"{PPO} --out run --overwrite"):
            with pytest.raises(SystemExit, match=r"Another process is still running .*run"):
                script(command)
    assert contents("run") == before


@pytest.mark.parametrize("out", ["file", "file/run"])
def test_an_out_that_cannot_be_a_folder_is_named(out, script):
    Path("file").write_text("mine")
    with pytest.raises(SystemExit, match=f"Could not use {out} .*--out"):
        script(f"{PPO} --out {out}")
    assert Path("file").read_text() == "mine"


def test_a_flipped_bit_in_a_weight_is_refused(script):
    script(f"{PPO} --out run")
    weights = torch.load("run/checkpoint.pt").values()
    weight = next(x for x in weights if torch.is_tensor(x) and x.ndim == 2).numpy().tobytes()
    for flag, path in [("--evaluate", "run/checkpoint.pt"), ("--resume", "run/resume.pt")]:
        content = bytearray(Path(path).read_bytes())
        content[content.index(weight) + 3] ^= 64
        Path(path).write_bytes(content)
        with pytest.raises(SystemExit, match=f"{path} is damaged"):
            script(f"ppo.py {flag} run")


def test_evaluations_are_kept_for_the_report_and_change_no_training(script):
    script(f"{PPO} --frames 300 --out a")
    script(f"{PPO} --frames 300 --out runs/b --evaluate-every 200")
    assert Path("a/checkpoint.pt").read_bytes() == Path("runs/b/checkpoint.pt").read_bytes()
    (first,), _ = read_runs(Path("runs"))
    printed = script("ppo.py --resume runs/b --frames 400 --out runs/c")[-1]
    (short, longer), notes = read_runs(Path("runs"))
    assert short.evaluations == first.evaluations and not notes
    assert (short.arm, longer.arm) == ("ppo frames=300", "ppo frames=400")
    assert list(longer.evaluations) == [200, 300, 400]
    assert printed == f"greedy return: {longer.curve('return')[400]:.2f}"
