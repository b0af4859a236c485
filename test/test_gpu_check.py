"""The GPU check's steps, rehearsed on the CPU, and the report that is drawn from them."""

import dataclasses
from unittest import mock

import pytest

import gpu_check
from reports import gpu_report
from training.results import StepResult

TABLE = ["| a |", "|---|", "| 1 |", "", "verdict: lawful"]
STEP = StepResult("sampling", "cuda", ["x.py"], {"torch": "2"}, "a device", 9.0, 0, TABLE)


def test_a_rehearsal_leaves_a_result_that_is_no_gpu_figure(tmp_path):
    settings = gpu_check.Settings(("sampling",), "cpu", results=tmp_path, flags="--samples 16000")
    assert gpu_check.main(settings) == 0
    report = StepResult.read(tmp_path / "steps" / "sampling.json").report
    assert sum(line.startswith("| float32 |") for line in report) == 4
    assert report[-1].startswith("verdict: lawful")
    with pytest.raises(ValueError, match=r"sampling\.json .* ran on 'cpu'"):
        gpu_report.report(tmp_path)


def test_a_step_that_fails_is_recorded_and_the_next_one_runs(tmp_path, monkeypatch):
    programs = {"tests": "print('a warning\\n1 failed'); exit(3)", "speed": "print('fast')"}
    monkeypatch.setattr(gpu_check, "command_of", lambda step, _: ["-c", programs[step]])
    assert gpu_check.main(gpu_check.Settings(tuple(programs), "cpu", results=tmp_path)) == 1
    found = [StepResult.read(gpu_report.step_path(tmp_path, step)) for step in programs]
    assert [(step.status, step.report) for step in found] == [(3, ["1 failed"]), (0, ["fast"])]


def test_a_step_prints_as_it_goes(tmp_path, monkeypatch):
    """The step's own child prints half a line, and goes on only once that has been passed on."""
    seen = tmp_path / "seen"
    waits = f"""if True:
        import os, time
        print('begun', end='')
        for _ in range(3000):
            if os.path.exists({str(seen)!r}):
                os._exit(0)
            time.sleep(0.01)
        os._exit(1)"""
    step = f"import subprocess, sys; exit(subprocess.call([sys.executable, '-c', {waits!r}]))"
    monkeypatch.setattr(gpu_check, "command_of", lambda *_: ["-c", step])
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    with mock.patch("sys.stdout") as stdout:
        stdout.buffer.write = seen.write_bytes
        assert gpu_check.main(gpu_check.Settings(("speed",), "cpu", results=tmp_path)) == 0
    assert seen.read_text() == "begun"


def test_the_report_says_what_ran_and_what_did_not(tmp_path, capsys):
    gpu_report.report(tmp_path)
    assert "Nothing is measured on a GPU" in capsys.readouterr().out
    for step in (STEP, dataclasses.replace(STEP, step="speed", status=1)):
        step.write(gpu_report.step_path(tmp_path, step.step))
    gpu_report.report(tmp_path)
    text = capsys.readouterr().out
    assert "GPU:** `tests`, `lock_step`, `twin_runs`." in text
    for part in ("`sampling`: passed", "`speed`: failed", "a device", "x.py", "\n".join(TABLE)):
        assert part in text


@pytest.mark.parametrize(
    "change", [{"step": "speed"}, {"status": "0"}, {"report": "text"}, {"versions": None}]
)
def test_a_step_that_cannot_be_used_is_named(change, tmp_path):
    dataclasses.replace(STEP, **change).write(gpu_report.step_path(tmp_path, "sampling"))
    with pytest.raises(ValueError, match=r"sampling\.json is not a result"):
        gpu_report.report(tmp_path)
