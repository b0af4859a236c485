"""The scripts check the masks of their first batch."""

import sys

import gymnasium
import pytest

BRIEF = "--env Own-v0 --frames 2048 --frames-per-batch 1024 --envs 8"


class Late(gymnasium.Wrapper):
    """Taxi, which reports the mask of the state before."""

    def step(self, action):
        mask = self.unwrapped.action_mask(self.unwrapped.s)
        return *self.env.step(action)[:4], {"action_mask": mask}


@pytest.mark.parametrize(
    "name",
    [
        "ppo.py",
        "discrete_sac.py --updates-per-batch 1",
        "recurrent.py --algorithm dqn --updates-per-batch 1",
    ],
)
@pytest.mark.parametrize("wrap", [Late, gymnasium.Wrapper])
def test_a_wrong_mask_is_named_once(name, wrap, script, monkeypatch, capsys):
    spec = gymnasium.envs.registration.EnvSpec("Own-v0", lambda: wrap(gymnasium.make("Taxi-v4")))
    monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
    monkeypatch.setattr("shared.run.Report.save", lambda *_: sys.exit("trained"))
    with pytest.raises(SystemExit, match=r"^trained$"):  # the evaluation would take far longer
        script(f"{name} {BRIEF}")
    said = [line for line in capsys.readouterr().out.splitlines() if "check_masks" in line]
    assert ["a step late" in line for line in said] == [True] * (wrap is Late)
