"""The manual's code runs, and its reference is complete."""

import importlib
import re
from pathlib import Path

import pytest

import torchrl_safe
from support import IS_OLD, stock
from torchrl_safe import envs, testing

ROOT = Path(__file__).parents[1]


def scripts(page):
    """Each block stands alone, but those of the tutorial and of the recipes make one script."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S)
    return ["\n".join(blocks)] if page.stem in ("tutorial", "llm-recipes") else blocks


BLOCKS = [
    pytest.param(page.stem, code, id=f"{page.stem}-{index}")
    for page in [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
    for index, code in enumerate(scripts(page))
]


@pytest.mark.parametrize(("page", "code"), BLOCKS)
def test_code_runs(page, code):
    if "benchmarl" in code:
        pytest.importorskip("benchmarl")
    if "GymEnv" in code or "gymnasium" in code:
        pytest.importorskip("gymnasium")
    if "tokenizers" in code or "transformers" in code:
        pytest.importorskip("transformers")
    if IS_OLD and (page == "trainers" or re.search("BCLoss|transformers", code)):
        pytest.skip("this recipe is for TorchRL 0.15")
    if page in ("environments", "games"):  # `make test-environments` trains them in full
        code = re.sub(r"\b\d+_\d{3}\b", "128", code)
    exec(code, {})


def test_the_reference_says_what_each_public_name_is_for():
    lines = re.findall(r"^[- ] .*", (ROOT / "docs/reference.md").read_text("utf-8"), re.M)
    public = {*torchrl_safe.__all__, "benchmarl"}
    public |= {f"envs.{name}" for name in envs.__all__}
    public |= {f"testing.{name}" for name in testing.__all__}
    assert set(re.findall(r"`([\w.]+)`", "\n".join(lines))) - {"k", "update"} == public


def test_the_table_of_losses_has_each_that_torchrl_exports():
    rows = re.findall(r"^\| (`.*?) \| (.*?) \|", (ROOT / "docs/losses.md").read_text("utf-8"), re.M)
    cover = {name: kind for names, kind in rows for name in re.findall(r"`(\w+)`", names)}
    homes = [importlib.import_module(f"torchrl.objectives{x}") for x in ("", ".multiagent", ".llm")]
    exported = {
        name
        for home in homes
        for name, x in vars(home).items()
        if isinstance(x, type) and issubclass(x, stock.LossModule) and x is not stock.LossModule
    }
    assert exported <= cover.keys() if IS_OLD else exported == cover.keys()
    ours = {name for name, kind in cover.items() if kind in ("Ours", "Masked")}
    assert ours == cover.keys() & set(torchrl_safe.__all__)
