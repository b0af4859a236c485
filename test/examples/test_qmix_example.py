"""`multi_agent.py --algorithm qmix`, whose loop differs by its exploration."""

import pytest
import torch


def test_it_anneals_its_exploration_and_resumes(script, few_foraging_games):
    few_foraging_games(4)
    small = "--envs 4 --frames-per-batch 100 --updates-per-batch 2 --hidden 8 --out run"
    script(f"multi_agent.py --algorithm qmix --frames 100 {small}")
    first = torch.load("run/resume.pt")["parts"]
    assert script("multi_agent.py --resume run --frames 200")[-1].startswith("greedy return: ")
    last = torch.load("run/resume.pt")["parts"]
    assert first["exploration"]["eps"] == pytest.approx(0.05)
    assert last["optimizer"]["state"][0]["exp_avg"].any()
    assert last["optimizer"]["state"][0]["step"] == 4
