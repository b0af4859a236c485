import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def script(monkeypatch, capsys, tmp_path):
    """Runs a command line in this process, which saves the imports, and gives the lines printed."""
    monkeypatch.chdir(tmp_path)

    def run(command, *more):
        name, *flags = command.split()
        monkeypatch.setattr(sys, "argv", [name, *flags, *map(str, more)])
        capsys.readouterr()
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.fixture
def few_foraging_games(monkeypatch):
    """The 500 games of each evaluation would take longer than all the rest."""
    batch = pytest.importorskip("shared.games").foraging_env

    def limit(most):
        def make(name, count, *rest):
            return batch(name, min(count, most), *rest)

        monkeypatch.setattr("shared.games.foraging_env", make)

    return limit
