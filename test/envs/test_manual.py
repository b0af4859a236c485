"""The manual's two training scripts learn what their pages say."""

import os
import re
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    "TRAIN_IN_FULL" not in os.environ, reason="a minute each; run `make test-environments`"
)


def printed(page, capsys):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", text, re.S)[1], {})
    return capsys.readouterr().out


def test_self_play_wins_nine_games_in_ten_in_either_seat(capsys):
    first, second = map(int, re.findall(r"wins (\d+)%", printed("games.md", capsys)))
    assert first > 90 and second > 90


def test_the_team_learns(capsys):
    first, *_, last = map(float, re.findall(r"(\S+) zombies", printed("environments.md", capsys)))
    assert last > 1.5 * first
