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


class NeverForbids(gymnasium.Wrapper):
    def action_masks(self):
        return [True, True]


@pytest.fixture
def findings(script, monkeypatch, capsys):
    def run(name, game):
        spec = gymnasium.envs.registration.EnvSpec("Own-v0", game)
        monkeypatch.setitem(gymnasium.registry, "Own-v0", spec)
        monkeypatch.setattr("shared.run.Report.save", lambda *_: sys.exit("trained"))
        with pytest.raises(SystemExit, match=r"^trained$"):  # the evaluation would take far longer
            script(f"{name} {BRIEF}")
        return [line for line in capsys.readouterr().out.splitlines() if "check_masks" in line]

    return run


@pytest.mark.parametrize(
    "name",
    [
        "ppo.py",
        "discrete_sac.py --updates-per-batch 1",
        "recurrent.py --algorithm dqn --updates-per-batch 1",
    ],
)
@pytest.mark.parametrize("wrap", [Late, gymnasium.Wrapper])
def test_a_wrong_mask_is_named_once(name, wrap, findings):
    said = findings(name, lambda: wrap(gymnasium.make("Taxi-v4")))
    assert ["a step late" in line for line in said] == [True] * (wrap is Late)


@pytest.mark.parametrize("wrap", [NeverForbids, gymnasium.Wrapper])
def test_a_mask_that_never_forbids_is_named_unless_the_game_has_none(wrap, findings):
    said = findings("ppo.py", lambda: wrap(gymnasium.make("CartPole-v1")))
    assert ["forbids no action" in line for line in said] == [True] * (wrap is NeverForbids)
