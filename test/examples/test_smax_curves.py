"""The stored SMAX runs, and what the manual says of them."""

import json
import shutil

import pytest

import smax_curves


def test_the_manuals_table_is_that_of_the_stored_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(smax_curves, "train")
    smax_curves.main(smax_curves.Settings(plot=tmp_path / "plot.png"))
    page = smax_curves.Settings.plot.with_name("multi-agent.md")
    assert capsys.readouterr().out in page.read_text("utf-8") and (tmp_path / "plot.png").exists()


@pytest.mark.parametrize(
    "damage", [{"flags": "--seed 9"}, {"frames": [1]}, {"greedy_win_rate": 97}, {"format": 2}]
)
def test_a_damaged_result_is_refused(damage, tmp_path):
    results = shutil.copytree(smax_curves.Settings.results, tmp_path / "results")
    path = results / "cooperative-0.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | damage))
    with pytest.raises(ValueError, match=r"cooperative-0\.json is not a result that can be used"):
        smax_curves.main(smax_curves.Settings(results, tmp_path / "plot.png"))
