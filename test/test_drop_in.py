"""Each class stands in for TorchRL's: its arguments, its methods, and what we override of it."""

import copy
import inspect
import os
import pydoc
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from torchrl.data import Categorical

import torchrl_safe as safe
from support import (
    ACTIONS,
    VERSION,
    batch,
    build_dqn,
    build_qmix,
    build_sac,
    masked_actor,
    mlp,
    reads,
    stock,
    team_q_batch,
)

MULTI_AGENT = ["MAPPOLoss", "IPPOLoss", "MultiAgentGAE"] if VERSION >= 13 else []
LOSSES = ["DiscreteSACLoss", "DQNLoss", "QMixerLoss", "A2CLoss"]
LOSSES += ["PPOLoss", "ClipPPOLoss", "KLPENPPOLoss"]
MODULES = [*LOSSES, "GAE", "TD0Estimator", "TD1Estimator", "TDLambdaEstimator", *MULTI_AGENT]


def build(library, name):
    """A module, and data for it."""
    data, critic = batch(masked_actor(safe)), reads(mlp(1), "observation", "state_value")
    builders = {"DiscreteSACLoss": build_sac, "DQNLoss": build_dqn, "QMixerLoss": build_qmix}
    if name in builders:
        return builders[name](library), team_q_batch() if name == "QMixerLoss" else data
    if name == "EGreedyModule":
        return library.EGreedyModule(Categorical(ACTIONS), action_mask_key="action_mask"), data
    if name.endswith("Loss"):
        return getattr(library, name)(masked_actor(library), critic), data
    options = {} if name[:3] in ("TD0", "TD1") else {"lmbda": 0.8}
    return getattr(library, name)(gamma=0.9, value_network=critic, **options), data


def select_and_reset(module, data):
    first = module.out_keys[0]
    selected = module.select_out_keys(first)(data.copy()).keys(True, True)
    assert first in selected
    assert module.out_keys == [first]
    module.reset_out_keys()
    return [set(selected), set(module(data.copy()).keys(True, True)), module.out_keys]


def public_behaviour(library, name):
    """What each public attribute, and each method that needs no argument, gives or raises."""
    uses = {"select_out_keys": select_and_reset}
    uses["deepcopy"] = lambda module, data: set(copy.deepcopy(module)(data).keys(True, True))
    names = [
        x for x in dir(getattr(stock, name)) if x[0] != "_" and not hasattr(torch.nn.Module, x)
    ]
    for attribute in set(names) - uses.keys():

        def use(module, data, attribute=attribute):
            found = getattr(module, attribute)
            if inspect.ismethod(found):
                takes_data = list(inspect.signature(found).parameters)[:1] == ["tensordict"]
                found(data) if takes_data else found()

        uses[attribute] = use
    outcomes = {}
    for attribute, use in uses.items():
        try:
            outcomes[attribute] = use(*build(library, name))
        except Exception as error:
            outcomes[attribute] = error
    return outcomes


def compare_with_stock_built_last():
    names = [*MODULES, "EGreedyModule"]
    ours, theirs = ({n: public_behaviour(lib, n) for n in names} for lib in (safe, stock))
    assert not isinstance(theirs["DiscreteSACLoss"]["select_out_keys"], Exception)
    differences = [
        (name, attribute, ours[name][attribute], expected)
        for name in names
        for attribute, expected in theirs[name].items()
        if not isinstance(expected, Exception) and ours[name][attribute] != expected
    ]
    assert not differences, differences


def test_every_public_method_in_a_process_that_has_built_no_stock_class():
    code = "import test_drop_in; test_drop_in.compare_with_stock_built_last()"
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    process = subprocess.run(
        [sys.executable, "-W", "ignore", "-c", code],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("name", MODULES)
def test_the_signature_is_torchrls_with_four_more_arguments(name):
    ours = inspect.signature(getattr(safe, name)).parameters
    theirs = list(inspect.signature(getattr(stock, name).__init__).parameters.values())[1:]
    assert not any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in ours.values())
    named = [p for p in theirs if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    assert list(ours.values())[: len(named)] == named
    assert list(ours)[-4:] == ["loss_mask_key", "fill", "group", "agent_keys"]
    assert "normalize_advantage" in ours or "PPO" not in name
    assert "gamma" in ours or name == "DiscreteSACLoss"
    assert "*args" not in pydoc.render_doc(getattr(safe, name).__init__)


@pytest.mark.parametrize(
    ("name", "method", "since"),
    [
        ("DiscreteSACLoss", "_alpha", 11),
        ("GAE", "_sanitize_next_obs_nan", 13),
        ("TD0Estimator", "_sanitize_next_obs_nan", 13),
    ],
)
def test_a_private_method_that_we_override_is_still_torchrls(name, method, since):
    assert hasattr(getattr(stock, name), method) == (since <= VERSION)


def test_set_keys_still_calls_the_private_method_that_the_token_loss_overrides(monkeypatch):
    calls = []
    monkeypatch.setattr(
        safe.TokenPPOLoss, "_forward_value_estimator_keys", lambda _, **keys: calls.append(keys)
    )
    safe.TokenPPOLoss().set_keys(mask="kept")
    assert calls == [{"mask": "kept"}]


@pytest.mark.parametrize("name", MODULES)
def test_no_other_private_method_is_overridden(name):
    ours = [c for c in getattr(safe, name).__mro__ if c.__module__.startswith("torchrl_safe")]
    own = {
        key
        for cls in ours
        for key, x in vars(cls).items()
        if key[0] == "_" != key[1] and isinstance(x, property | staticmethod | type(build))
    }
    overridden = {key for key in own if hasattr(getattr(stock, name), key)}
    assert overridden <= {"_alpha", "_sanitize_next_obs_nan"}


def test_the_version_is_the_packages():
    assert safe.__version__ == version("torchrl_safe")
