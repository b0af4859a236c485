"""Editors see the constructors' real arguments. Run this file to write the stub that they read."""

import ast
import inspect
import textwrap
from pathlib import Path

from support import needs_new
from torchrl_safe import objectives

STUB = Path(objectives.__file__).with_suffix(".pyi")
HEAD = """\
# The arguments that each constructor passes on to TorchRL 0.15, for editors and type checkers.
# Written by `python test/test_editor_stub.py`.
# fmt: off
# isort: skip_file

from typing import TYPE_CHECKING, Any, Literal

from ..functional._distributed import Group
from ._shared.mask_options import MaskKey
"""
FOR_THE_MANUAL = "else:  # mkdocstrings takes a name's last definition, and needs the docstrings\n"
# TorchRL's annotations are narrower than what it accepts, and would raise false alarms.
TYPES = {"loss_mask_key": "MaskKey", "fill": 'Literal["zeros", "copy"]', "group": "Group"}
CLASSES = {name: getattr(objectives, name) for name in objectives.__all__}
DROP_INS = {name: cls for name, cls in CLASSES.items() if hasattr(cls.__init__, "__signature__")}


def homes():
    """The module from which the package imports each name."""
    source = ast.parse(Path(objectives.__file__).read_text("utf-8"))
    imports = [node for node in source.body if isinstance(node, ast.ImportFrom)]
    return {alias.name: node.module for node in imports for alias in node.names}


def declared(parameter):
    text, default = f"{parameter.name}: {TYPES.get(parameter.name, 'Any')}", parameter.default
    if default is parameter.empty:
        return text
    return f"{text} = {default!r}".replace("'", '"')


def declaration(name, cls):
    parameters = inspect.signature(cls).parameters.values()
    by_position = [declared(p) for p in parameters if p.kind is not p.KEYWORD_ONLY]
    by_keyword = [declared(p) for p in parameters if p.kind is p.KEYWORD_ONLY]
    bases = [f"_{name}", *(base.__name__ for base in cls.__bases__ if base in DROP_INS.values())]
    words = " ".join(f"{x.replace(' ', '~')}," for x in ["self", *by_position, "*", *by_keyword])
    lines = textwrap.indent(textwrap.fill(words, 88).replace("~", " "), " " * 8)
    return f"class {name}({', '.join(bases)}):\n    def __init__(\n{lines}\n    ) -> None: ...\n"


def stub():
    imports = "".join(
        f"from .{home} import {name} as {'_' * (name in DROP_INS)}{name}\n"
        for name, home in homes().items()
    )
    depth = {name: len({*cls.__mro__} & {*DROP_INS.values()}) for name, cls in DROP_INS.items()}
    classes = [declaration(name, DROP_INS[name]) for name in sorted(DROP_INS, key=depth.get)]
    sources = "".join(f"from .{homes()[name]} import {name} as {name}\n" for name in DROP_INS)
    declarations, sources = (textwrap.indent(x, "    ") for x in ("\n".join(classes), sources))
    return f"{HEAD}{imports}\nif TYPE_CHECKING:\n{declarations}\n{FOR_THE_MANUAL}{sources}"


@needs_new
def test_the_stub_is_up_to_date():
    assert STUB.read_text("utf-8") == stub(), "Run `python test/test_editor_stub.py`."


@needs_new
def test_the_stub_declares_the_real_signatures(monkeypatch):
    monkeypatch.setattr("typing.TYPE_CHECKING", True)
    exec(STUB.read_text("utf-8"), names := {"__name__": "stub", "__package__": objectives.__name__})
    for name, cls in CLASSES.items():
        assert issubclass(names[name], cls)
        shown, real = (inspect.signature(c).parameters.values() for c in (names[name], cls))
        for a, b in zip(shown, real, strict=True):
            assert (a.name, a.kind, a.default) == (b.name, b.kind, b.default)


if __name__ == "__main__":
    STUB.write_text(stub(), "utf-8")
