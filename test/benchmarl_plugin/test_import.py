"""What the plug-in says where BenchMARL is missing or broken."""

import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, r"install torchrl_safe with its \[benchmarl\] extra"),
        ("from torchrl import Gone", "^cannot import name 'Gone'"),
        ("import absent_library", "^No module named 'absent_library'"),
    ],
)
def test_only_a_missing_benchmarl_is_called_missing(source, message, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "torchrl_safe.benchmarl", raising=False)
    monkeypatch.setitem(sys.modules, "benchmarl", None)
    if source is not None:
        del sys.modules["benchmarl"]
        (tmp_path / "benchmarl.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ImportError, match=message):
        importlib.import_module("torchrl_safe.benchmarl")
