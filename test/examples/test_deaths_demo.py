"""The numbers with which the README opens."""

from pathlib import Path

import pytest

from support import needs_new


@needs_new
def test_ours_are_right_and_torchrls_are_those_of_the_readme(script):
    pytest.importorskip("pettingzoo")
    lines = script("deaths_demo.py")
    theirs, ours, right = ([x.split(maxsplit=1)[1] for x in lines[row::4]] for row in (1, 2, 3))
    assert ours == right == ["[2, 1, 2, 1, 2, 1]", "3.00", "0.00"]
    assert theirs == ["[6, 5, 4, 3, 2, 1]", "2.00", "0.48"]
    readme = (Path(__file__).parents[2] / "README.md").read_text("utf-8")
    assert all(number in readme for number in (theirs[0], ours[0], theirs[2]))
