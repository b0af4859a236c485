"""No run is lost to another run, or to a full disk."""

import errno
import json
import os
from pathlib import Path

import pytest

PPO = "ppo.py --env CartPole-v1 --envs 4 --frames 100 --frames-per-batch 100 --hidden 8"


@pytest.fixture(autouse=True)
def no_evaluation(monkeypatch):
    monkeypatch.setattr("shared.envs.greedy_return", lambda *_: 0)


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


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
    """A resumed run writes five files. The disk fills up at each in turn."""
    script(f"{PPO} --out run")

    def fsync(descriptor):
        if not next(left):
            os.ftruncate(descriptor, 3)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    for room in range(5):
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
    [(1, f"{PPO} --out run"), (1, "ppo.py --resume run"), (2, "ppo.py --resume run")],
)
def test_a_run_that_was_killed_early_starts_again(files, again, script, monkeypatch):
    """It has written one file before its first checkpoint, and two halfway through that."""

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
    for name in ("curve.csv", "checkpoint.pt"):
        assert Path("run", name).read_bytes() == Path("unbroken", name).read_bytes()
